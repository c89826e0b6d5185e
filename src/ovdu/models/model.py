"""The model that the rest of the package sees, whichever library is underneath."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ovdu.cache import content_key
from ovdu.models.library import Library
from ovdu.models.parts import Weights
from ovdu.models.readout import TextReadout
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS, Pooled, Tower

_KEY_VERSION = 2
"""Raise it whenever decoding or the forward pass changes its result, so that old cache entries miss."""


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A tower, its weights and a readout. An edited model is a new one, which shares unchanged tensors."""

    name: str
    revision: str | None
    library: Library
    tower: Tower
    readout: TextReadout
    weights: Weights
    """The vision tower's, in fp32. The rest of the model is frozen, and stays inside the library."""
    known_digests: Mapping[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, device={self.device.type!r})"

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    @property
    def logit_scale(self) -> Tensor:
        return self.readout.log_scale.exp()

    @cached_property
    def add_ons(self) -> Weights:
        """The weights that the library's model has no place for. With any, there is no checkpoint."""
        ordinary = set(self.library.tower.names())
        return {name: tensor for name, tensor in self.weights.items() if name not in ordinary}

    def with_weights(self, tensors: Weights) -> Self:
        """This model with some vision tensors replaced. Gradients flow to the tensors given."""
        moved = {name: tensor.to(self.device) for name, tensor in tensors.items()}
        known = {name: digest for name, digest in self.known_digests.items() if name not in tensors}
        return replace(self, weights={**self.weights, **moved}, known_digests=known)

    def advance(self, tokens: Tokens, start: int, stop: int) -> Tokens:
        return self.tower.advance(self.weights, tokens, start, stop)

    def forward(self, inputs: Tokens | Tensor, start: int = PIXELS) -> Pooled:
        """From the pixels or tokens at depth `start`. A bare tensor is one tile a picture."""
        tokens = inputs if isinstance(inputs, Tokens) else Tokens.of(inputs)
        return self.tower.pool(self.weights, self.advance(tokens, start, self.tower.pool_depth))

    @cached_property
    def digests(self) -> dict[str, str]:
        """The SHA-256 of every tensor, the text tower's included."""
        tensors = {**dict(self.library.native.named_parameters()), **self.weights}
        unknown = {name: tensor for name, tensor in tensors.items() if name not in self.known_digests}
        return {**self.known_digests, **_digests(unknown)}

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the weights, wherever they were loaded from. Saved edits depend on it."""
        return content_key(self.digests)

    @cached_property
    def keys(self) -> dict[int, str]:
        """For each depth, and one past the pool for the embedding: a key of all that decides it.

        Two models have the same keys up to their first differing weight, and so share that prefix.
        """
        add_ons = {name: self.digests[name] for name in self.add_ons}
        key = content_key(_KEY_VERSION, self.library.preprocessing, self.device.type, add_ons)
        keys = {PIXELS: key}
        for depth, layer in self.tower.layers().items():
            key = keys[depth + 1] = content_key(key, layer, [self.digests[name] for name in layer.names])
        return keys

    @cached_property
    def readout_key(self) -> str:
        """A key of all that is not the tower."""
        tower = set(self.tower.names())
        rest = {name: digest for name, digest in self.digests.items() if name not in tower}
        return content_key(_KEY_VERSION, self.readout.architecture, rest, self.device.type)


def _digests(tensors: Weights) -> dict[str, str]:
    # The threads only hash: MPS must be touched from one thread.
    arrays = (tensor.detach().cpu().flatten().contiguous().numpy() for tensor in tensors.values())
    with ThreadPoolExecutor() as pool:
        digests = pool.map(lambda array: hashlib.sha256(array.data).hexdigest(), arrays)
        return dict(zip(tensors, digests, strict=True))
