"""The base class of the adapters to transformers and open_clip, and the errors that they share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import nn

from ovdu.errors import OvduError
from ovdu.models.families import Scope
from ovdu.models.parts import Weights, copy_sharing_tensors
from ovdu.models.readout import Readout
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Tower

Order = Sequence[int | None]
"""For each block of a rearranged tower: its index in the old tower, or None for a new block."""


class Library(ABC):
    name = "transformers"
    dtype = torch.float32
    """The dtype that its checkpoints are saved in by default."""
    native: Any
    """The library's own model. It is frozen, and never changed."""
    tower: Tower
    vision: nn.Module
    """A part of `native` whose every parameter must be in `tower`."""
    readout: Readout
    preprocessing: str
    """A full description of how a picture becomes pixels, for cache keys."""

    def without_tiles(self) -> Self:
        return self

    @abstractmethod
    def with_blocks(self, order: Order) -> Self:
        """An adapter to a model with its tower's blocks in that order, and a configuration to match."""

    @abstractmethod
    def preprocess(self, image: Image.Image) -> Tokens: ...

    @abstractmethod
    def save(self, folder: Path, vision_weights: Weights, dtype: torch.dtype, exact: Collection[str]) -> None:
        """Write a checkpoint that the library loads alone, offline. The tensors in `exact` stay fp32."""

    def _rearranged(self, order: Order) -> Any:
        """A copy of `native` with the blocks in that order. A new one is all zeros, and so the identity."""
        native = copy_sharing_tensors(self.native)
        blocks: Any = native.get_submodule(self.tower.blocks_path)
        chosen = [_zeroed(blocks[0]) if index is None else blocks[index] for index in order]
        del blocks[:]
        blocks.extend(chosen)
        return native


def _zeroed(block: nn.Module) -> nn.Module:
    new = copy.deepcopy(block)
    for tensor in new.parameters():
        tensor.detach().zero_()
    return new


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
