"""The model that the rest of the package sees, whichever library is underneath."""

import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.cache import content_key
from ovdu.models import prompts
from ovdu.models.library import Library
from ovdu.models.tower import PIXELS, Pooled, Tower, Weights

_KEY_VERSION = 1
"""Raise it whenever decoding or the forward pass changes its result, so that old cache entries miss."""


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Immutable: an edited model is a new one, which shares the tensors that did not change."""

    name: str
    revision: str | None
    library: Library
    weights: Weights
    """The vision tower's, in fp32. The text tower is frozen and stays inside the library."""
    add_ons: Weights = field(default_factory=dict)
    known_digests: Mapping[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, device={self.device.type!r})"

    @property
    def tower(self) -> Tower:
        return self.library.tower

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    @property
    def logit_scale(self) -> Tensor:
        scale: Tensor = self.library.native.logit_scale.exp()
        return scale

    def with_weights(self, tensors: Weights, add_ons: Weights | None = None) -> Self:
        """This model with some vision tensors replaced. Gradients flow to the tensors given."""
        return replace(
            self,
            weights={**self.weights, **{name: tensor.to(self.device) for name, tensor in tensors.items()}},
            add_ons={
                **self.add_ons,
                **{name: tensor.to(self.device) for name, tensor in (add_ons or {}).items()},
            },
            known_digests={
                name: digest for name, digest in self.known_digests.items() if name not in tensors
            },
        )

    def advance(self, inputs: Tensor, start: int, stop: int) -> Tensor:
        """The tokens at depth `stop`, from the pixels or tokens at depth `start`."""
        for depth in range(start, stop):
            if depth == PIXELS:
                inputs = self.tower.stem(self.weights, inputs, prompts.first_prompts(self.add_ons))
            else:
                prompted = prompts.prompt_layer(self.add_ons, self.tower, depth, inputs)
                inputs = self.tower.blocks[depth](self.weights, prompted)
        return inputs

    def forward(self, inputs: Tensor, start: int = PIXELS) -> Pooled:
        depth = self.tower.pool_depth
        tokens = prompts.prompt_layer(self.add_ons, self.tower, depth, self.advance(inputs, start, depth))
        return self.tower.pool(self.weights, tokens)

    def tokenize(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """(names, templates, length)."""
        templates = prompts.placeholder_templates(self.add_ons, templates)
        texts = [template.replace("{}", name) for name in names for template in templates]
        return self.library.tokenize(texts).reshape(len(names), len(templates), -1)

    def encode_text(self, tokens: Tensor) -> Tensor:
        """Unit vectors for rows of tokens, with a gradient for learned text prompts."""
        with prompts.prompted_text(self.add_ons, self.library):
            return F.normalize(self.library.encode_tokens(tokens.to(self.device)).float(), dim=-1)

    @cached_property
    def digests(self) -> dict[str, str]:
        """The SHA-256 of every tensor, the text tower's included."""
        tensors = {**dict(self.library.native.named_parameters()), **self.weights}
        unknown = {name: tensor for name, tensor in tensors.items() if name not in self.known_digests}
        return {**self.known_digests, **_digests(unknown)}

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the weights, wherever they were loaded from. Saved edits depend on it."""
        return content_key(self.digests | _digests(self.add_ons))

    @cached_property
    def keys(self) -> dict[int, str]:
        """For each depth, and one past the pool for the embedding: a key of all that decides it.

        Two models have the same keys up to their first differing weight, and so share that prefix.
        """
        key = content_key(_KEY_VERSION, self.library.preprocessing, self.device.type)
        keys = {PIXELS: key}
        add_ons = _digests(self.add_ons)
        for depth, layer in self.tower.layers().items():
            key = keys[depth + 1] = content_key(
                key, layer, [self.digests[name] for name in layer.names], add_ons
            )
        return keys

    @cached_property
    def text_key(self) -> str:
        text = {name: digest for name, digest in self.digests.items() if name not in self.weights}
        learned = _digests({name: tensor for name, tensor in self.add_ons.items() if name == prompts.TEXT})
        return content_key(_KEY_VERSION, self.library.text_architecture, text, learned, self.device.type)


def _digests(tensors: Weights) -> dict[str, str]:
    def digest(tensor: Tensor) -> str:
        return hashlib.sha256(tensor.detach().cpu().flatten().contiguous().numpy().data).hexdigest()

    with ThreadPoolExecutor() as pool:
        return dict(zip(tensors, pool.map(digest, tensors.values()), strict=True))
