"""What an adapter to transformers or open_clip provides, and the helpers that both use."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' own notes and progress bars."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def _refusing_code() -> Iterator[None]:
    """open_clip passes no `trust_remote_code` on, so transformers would offer to run a tokenizer's code."""
    from transformers import dynamic_module_utils

    seconds_to_answer = dynamic_module_utils.TIME_OUT_REMOTE_CODE
    dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0
    try:
        yield
    finally:
        dynamic_module_utils.TIME_OUT_REMOTE_CODE = seconds_to_answer


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Load quietly, without touching the global generator, and explain a failure."""
    try:
        with quietly(), _refusing_code(), torch.random.fork_rng(devices=[]):
            yield
    except OvduError:
        raise
    except pickle.UnpicklingError as error:
        raise OvduError(
            f"The weights file of '{name}' is damaged or holds more than tensors, and ovdu runs no code from "
            "a model. Use the same weights as a .safetensors file."
        ) from error
    except Exception as error:  # the hub, safetensors and both libraries each raise their own types
        if "trust_remote_code" in str(error):
            raise unsupported(name, "it needs code of its own, which ovdu never runs") from error
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OvduError(
            f"Cannot load the model '{name}': {cause}\nCheck the name or the folder. A hub model needs the "
            "network once: after a broken download, run the command again."
        ) from error
