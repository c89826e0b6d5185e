"""All that a method is shown: pictures and names of seen classes, never a test picture."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.data.split import Split
from ovdu.evaluation.predictions import text_features
from ovdu.models.model import Model


@dataclass(frozen=True)
class Takedown:
    """What words add to the pictures."""

    name: str | None = None
    describe: tuple[str, ...] = ()
    unlike: tuple[str, ...] = ()
    covers_all: bool = False
    """Whether no picture is held out."""
    corrected: tuple[Sequence[Sample], Sequence[Sample]] = (), ()
    """The pictures that a reviewer put to forget, and to retain."""


@dataclass(frozen=True)
class Examples:
    samples: tuple[Sample, ...]
    forget: tuple[str, ...]
    classes: tuple[str, ...]
    """The seen classes. Empty for data without classes."""
    class_names: tuple[str, ...]
    templates: tuple[str, ...]
    seed: int
    """Every random choice of a method starts from this, in a generator of its own."""
    keep: tuple[Sample, ...] = ()
    """Unlabelled pictures of anything else that must stay as it is."""
    takedown: Takedown = field(default_factory=Takedown)

    @classmethod
    def of(
        cls,
        split: Split,
        samples: Sequence[Sample],
        templates: Sequence[str],
        seed: int,
        keep: Sequence[Sample] = (),
    ) -> Self:
        names = tuple(split.class_names[label] for label in split.seen)
        return cls(tuple(samples), split.forget, split.seen, names, tuple(templates), seed, tuple(keep))

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def labels(self) -> Tensor:
        """Each picture's index in `classes`."""
        index = {label: place for place, label in enumerate(self.classes)}
        return torch.tensor([index[str(sample.label)] for sample in self.samples])

    @cached_property
    def is_forget(self) -> Tensor:
        return torch.tensor([sample.domain in self.forget for sample in self.samples])

    def text_features(self, model: Model) -> Tensor:
        return text_features(model, self.class_names, self.templates).to(model.device)

    def of_classes(self, classes: Collection[str]) -> Self:
        """As if no other class had been seen."""
        kept = {
            label: name
            for label, name in zip(self.classes, self.class_names, strict=True)
            if label in classes
        }
        samples = tuple(sample for sample in self.samples if sample.label in kept)
        return replace(self, samples=samples, classes=tuple(kept), class_names=tuple(kept.values()))

    def forgetting_only(self, domains: Collection[str]) -> Self:
        """Without the pictures of the other forget domains."""
        kept = (
            sample for sample in self.samples if sample.domain in domains or sample.domain not in self.forget
        )
        return replace(self, samples=tuple(kept), forget=tuple(domains))
