"""What an adapter to transformers or open_clip provides, and how it describes a tower."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor, nn

from ovdu.errors import OvduError
from ovdu.models.tower import Linear, Norm, Tower, Weights


class Library(Protocol):
    name: str
    native: Any
    """The library's own model: in fp32, frozen, and never changed."""
    tower: Tower
    vision: nn.Module
    preprocessing: str
    """Says everything about how a picture becomes pixels, for cache keys."""
    text_architecture: str

    @property
    def text_blocks(self) -> Sequence[nn.Module]: ...

    @property
    def text_width(self) -> int: ...

    def text_head(self) -> tuple[nn.LayerNorm, Tensor, Tensor | None]:
        """The text tower's last norm, and the matrix (outputs, inputs) and bias that follow it."""

    def preprocess(self, image: Image.Image) -> Tensor: ...

    def tokenize(self, prompts: Sequence[str]) -> Tensor: ...

    def encode_tokens(self, tokens: Tensor) -> Tensor: ...

    def save(self, folder: Path, vision_weights: Weights, dtype: torch.dtype) -> None:
        """Write a checkpoint that the library loads alone, offline."""


class Namer:
    """Describes a model's modules by the names of their tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(tensor): name for name, tensor in model.named_parameters()}

    def __call__(self, tensor: Tensor) -> str:
        return self._names[id(tensor)]

    def linear(self, module: Any) -> Linear:
        return self.fused(module.weight, module.bias, 1)[0]

    def fused(self, weight: Tensor, bias: Tensor | None, count: int) -> list[Linear]:
        bias_name = None if bias is None else self(bias)
        return [Linear(self(weight), bias_name, (index, count)) for index in range(count)]

    def norm(self, module: Any) -> Norm:
        return Norm(self(module.weight), self(module.bias), module.eps)


def unsupported(architecture: str, reason: str) -> OvduError:
    return OvduError(
        f"Cannot edit the architecture '{architecture}': {reason}. Use a CLIP, SigLIP or fixed-resolution "
        "SigLIP 2 model whose vision tower is a plain transformer."
    )
