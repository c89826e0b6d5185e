"""The model that the rest of the package sees, whichever library is underneath."""

import hashlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Self, TypeVar

import torch
from torch import Tensor

from ovdu.cache import content_key
from ovdu.errors import OvduError
from ovdu.models.generative.readout import LanguageReadout
from ovdu.models.library import Library, Order
from ovdu.models.parts import Weights
from ovdu.models.readout import Readout, TextReadout
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS, Pooled, Tower

if TYPE_CHECKING:
    from ovdu.methods.gate.ledger import GateRecord

T = TypeVar("T")

_KEY_VERSION = 3
"""Raise it whenever decoding or the forward pass changes its result, so that old cache entries miss."""
_HASHED_AT_ONCE = 16


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A tower, its weights and a readout. An edited model is a new one, which shares unchanged tensors."""

    name: str
    revision: str | None
    library: Library
    tower: Tower
    readout: Readout
    weights: Weights
    """The vision tower's weights, in fp32. The rest of the model is frozen, and stays inside the library."""
    known_digests: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = field(default=(), kw_only=True)
    """The warnings from loading it, which every run that is made from it records."""

    def __repr__(self) -> str:
        return f"Model({self.name!r}, device={self.device.type!r})"

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    @property
    def text(self) -> TextReadout:
        """The readout, for work that only a contrastive model can do."""
        if not isinstance(self.readout, TextReadout):
            raise OvduError(
                f"This needs one embedding to compare with a text tower's, and '{self.name}' "
                f"{self.readout.manner}. Use CLIP or SigLIP."
            )
        return self.readout

    @property
    def language(self) -> LanguageReadout:
        """The readout, for work that only a generative model can do."""
        if not isinstance(self.readout, LanguageReadout):
            raise OvduError(
                f"'{self.name}' cannot answer in words. ovdu predict lets it choose among labels."
            )
        return self.readout

    @property
    def is_tiled(self) -> bool:
        return isinstance(self.readout, LanguageReadout) and self.readout.prompter.is_tiled

    @property
    def can_tile(self) -> bool:
        """Whether the processor can tile, even if that is off, since some servers ignore the setting."""
        return isinstance(self.readout, LanguageReadout) and self.readout.prompter.can_tile

    def without_tiles(self) -> Self:
        """This model with a processor that gives one view of each picture."""
        library = self.library.without_tiles()
        return self if library is self.library else replace(self, library=library, readout=library.readout)

    @cached_property
    def add_ons(self) -> Weights:
        """Weights that the architecture lacks, such as learned prompts. No checkpoint can hold them."""
        native = set(self.library.tower.names())
        return {name: tensor for name, tensor in self.weights.items() if name not in native}

    @property
    def gates(self) -> "tuple[GateRecord, ...]":
        """The takedowns that can be lifted again, oldest first. A plain checkpoint knows of none."""
        return ()

    @property
    def added_blocks(self) -> range:
        """The blocks that those add to the tower."""
        return range(0)

    @property
    def blanks_regions(self) -> bool | None:
        """Whether they find their domains inside other pictures too. None without any."""
        return None

    def without_gates(self) -> "Model":
        return self

    def with_weights(self, tensors: Weights) -> Self:
        """This model with some vision tensors replaced. Gradients flow to the tensors given."""
        moved = {name: tensor.to(self.device) for name, tensor in tensors.items()}
        known = {name: digest for name, digest in self.known_digests.items() if name not in tensors}
        return replace(self, weights={**self.weights, **moved}, known_digests=known)

    def with_new_blocks(self, added: range) -> "Model":
        order: list[int | None] = list(range(self.tower.block_count))
        order[added.start : added.start] = [None] * len(added)
        return self.with_blocks(order) if added else self

    def without_blocks(self, removed: range) -> "Model":
        kept = [index for index in range(self.tower.block_count) if index not in removed]
        return self.with_blocks(kept) if removed else self

    def with_blocks(self, order: Order) -> "Model":
        """This model with its tower's blocks in that order. A new block starts as the identity."""
        library, path = self.library.with_blocks(order), f"{self.tower.blocks_path}."

        def renamed(named: Mapping[str, T]) -> dict[str, T]:
            moved = {name: value for name, value in named.items() if not name.startswith(path)}
            for new, old in enumerate(order):
                own = (name for name in named if name.startswith(f"{path}{old}."))
                moved |= {name.replace(f"{path}{old}.", f"{path}{new}."): named[name] for name in own}
            return moved

        weights = {name: library.native.get_parameter(name).detach() for name in library.tower.names()}
        parts = library, library.tower, library.readout, weights | renamed(self.weights)
        return Model(self.name, self.revision, *parts, renamed(self.digests), warnings=self.warnings)

    def advance(self, tokens: Tokens, start: int, stop: int) -> Tokens:
        return self.tower.advance(self.weights, tokens, start, stop)

    def forward(self, tokens: Tokens, start: int = PIXELS) -> Pooled:
        """The pooled output, from the pixels or tokens at depth `start`."""
        return self.tower.pool(self.weights, self.advance(tokens, start, self.tower.pool_depth))

    @cached_property
    def digests(self) -> dict[str, str]:
        """The SHA-256 of every tensor, the readout's included."""
        tensors = {**dict(self.library.native.named_parameters()), **self.weights}
        # The readout's tensors are hashed in the checkpoint's dtype, whichever dtype they run in.
        unknown = (
            (name, tensor if name in self.weights else tensor.to(self.library.dtype))
            for name, tensor in tensors.items()
            if name not in self.known_digests
        )
        return {**self.known_digests, **_digests(unknown)}

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the weights, wherever they were loaded from. Saved edits depend on it."""
        return content_key(self.digests)

    @cached_property
    def tower_key(self) -> str:
        """Identifies the tower's weights alone. A ledger depends on it."""
        return content_key({name: self.digests[name] for name in self.tower.names()})

    @cached_property
    def keys(self) -> dict[int, str]:
        """The cache key of the activations at each depth. The last, one past the pool, is the embedding's.

        Each is a hash of the key before it and of one layer's architecture and weights. So two models have
        the same keys, and share cached activations, up to their first differing weight.
        """
        add_ons = {name: self.digests[name] for name in self.add_ons}
        arithmetic = type(self.library.tower).__name__, self.device.type
        key = content_key(_KEY_VERSION, self.library.preprocessing, arithmetic, {})
        keys = {PIXELS: key}
        for depth, layer in self.tower.layers().items():
            if add_ons and depth == self.tower.add_on_depth:
                key = content_key(key, add_ons)
            key = keys[depth + 1] = content_key(key, layer, [self.digests[name] for name in layer.names])
        if not self.readout.has_one_embedding:  # the readout's own weights make its embedding
            keys[depth + 1] = content_key(key, self.readout_key)
        return keys

    @cached_property
    def readout_key(self) -> str:
        """The cache key of everything but the tower."""
        tower = set(self.tower.names())
        rest = {name: digest for name, digest in self.digests.items() if name not in tower}
        return content_key(_KEY_VERSION, self.readout.architecture, rest, self.device.type)


def _digests(tensors: Iterator[tuple[str, Tensor]]) -> dict[str, str]:
    """Hash a few tensors at a time, so that a large model is never copied whole."""
    digests: dict[str, str] = {}
    with ThreadPoolExecutor() as pool:
        while some := dict(islice(tensors, _HASHED_AT_ONCE)):
            # The threads only hash: MPS must be touched from one thread.
            arrays = (
                each.detach().cpu().flatten().contiguous().view(torch.uint8).numpy() for each in some.values()
            )
            hashes = pool.map(lambda array: hashlib.sha256(array.data).hexdigest(), arrays)
            digests.update(zip(some, hashes, strict=True))
    return digests
