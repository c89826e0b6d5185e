"""A library's model with more blocks in its tower, or fewer."""

import copy
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from PIL import Image
from torch import nn

from ovdu.errors import OvduError
from ovdu.models.families import Scope
from ovdu.models.parts import Weights
from ovdu.models.readout import Readout
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Tower

Order = Sequence[int | None]
"""For each block of the new tower: its index in the old one, or None for a new block."""


def rearranged(native: nn.Module, path: str, order: Order) -> Any:
    """A copy that shares its tensors, with the list of blocks at `path` in that order.

    A new block is all zeros, and so adds nothing to the stream.
    """
    shared = {id(tensor): tensor for tensor in chain(native.parameters(), native.buffers())}
    result = copy.deepcopy(native, shared)
    blocks: Any = result.get_submodule(path)
    chosen = [_zeroed(blocks[0]) if index is None else blocks[index] for index in order]
    del blocks[:]
    blocks.extend(chosen)
    return result


def _zeroed(block: nn.Module) -> nn.Module:
    new = copy.deepcopy(block)
    for tensor in new.parameters():
        tensor.detach().zero_()
    return new


class Library(Protocol):
    name: str
    native: Any
    """The library's own model: frozen, and never changed."""
    dtype: torch.dtype
    """What its checkpoints are written in, unless another type is asked for."""
    tower: Tower
    vision: nn.Module
    preprocessing: str
    """Says everything about how a picture becomes pixels, for cache keys."""

    @property
    def readout(self) -> Readout: ...

    def without_tiles(self) -> Self: ...

    def with_blocks(self, order: Order) -> Self:
        """Over a model with its tower's blocks in that order, and a configuration that says so."""

    def preprocess(self, image: Image.Image) -> Tokens: ...

    def save(self, folder: Path, vision_weights: Weights, dtype: torch.dtype, exact: Collection[str]) -> None:
        """Write a checkpoint that the library loads alone, offline. The tensors named `exact` stay fp32."""


def describe(family: Callable[[Scope], Tower], native: nn.Module, architecture: str) -> Tower:
    try:
        return family(Scope(native))
    except AttributeError as error:
        raise unsupported(architecture, f"its layers differ from its family's ({error})") from error


def unsupported(architecture: str, reason: str) -> OvduError:
    return OvduError(
        f"Cannot edit the architecture '{architecture}': {reason}. Use a CLIP, SigLIP or fixed-resolution "
        "SigLIP 2 model whose vision tower is a plain transformer; an Idefics3, SmolVLM, LLaVA, "
        "PaliGemma or Gemma 3; or an OWL-ViT or OWLv2."
    )


def without_text_tower(name: str) -> OvduError:
    return OvduError(
        f"'{name}' is an image encoder without its text tower, which ovdu needs to measure the edit and to "
        "choose what a forgotten picture becomes. Load its weights into the whole CLIP or SigLIP that it "
        "came from, and give ovdu that model."
    )


def unmerged_adapter(name: str) -> OvduError:
    return OvduError(
        f"'{name}' has a PEFT adapter that is not part of its weights. Load it as a peft.PeftModel, and "
        "either pass that to ovdu, or save its merge_and_unload() with the processor to a new folder."
    )
