"""All that a method is shown: pictures and names of seen classes, never a test picture."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.data.split import Split
from ovdu.errors import OvduError
from ovdu.evaluation.outcomes import Mistake
from ovdu.evaluation.predictions import text_features
from ovdu.models.model import Model


class InseparableError(OvduError):
    """A method cannot tell the two sides apart. The run writes a page of these `mistakes` among `samples`."""

    def __init__(self, message: str, mistakes: Sequence[Mistake], samples: Sequence[Sample]) -> None:
        super().__init__(message)
        self.mistakes, self.samples = mistakes, samples


@dataclass(frozen=True)
class Takedown:
    """What is known beyond the pictures, when words or a manifest sorted them."""

    name: str | None = None
    describe: tuple[str, ...] = ()
    unlike: tuple[str, ...] = ()
    covers_all: bool = False
    """Whether the method is given every picture, so that there is no test split."""
    corrected: tuple[Sequence[Sample], Sequence[Sample]] = (), ()
    """The training pictures that a reviewer marked to forget, and those marked to retain."""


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
        """The examples of these classes alone, as if no other class had been seen."""
        kept = {
            label: name
            for label, name in zip(self.classes, self.class_names, strict=True)
            if label in classes
        }
        samples = tuple(sample for sample in self.samples if sample.label in kept)
        return replace(self, samples=samples, classes=tuple(kept), class_names=tuple(kept.values()))

    def forgetting_only(self, domains: Collection[str]) -> Self:
        """The examples without the pictures of the other domains to forget."""
        kept = (
            sample for sample in self.samples if sample.domain in domains or sample.domain not in self.forget
        )
        return replace(self, samples=tuple(kept), forget=tuple(domains))
