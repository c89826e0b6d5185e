"""Learned prompts (ADU's): tensors that run beside a model's weights and fit in no ordinary checkpoint."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ovdu.errors import OvduError
from ovdu.models.library import Library
from ovdu.models.tower import Attention, Linear, Norm, Tower, Weights

VISION = "vision_prompts"
"""(blocks, tokens, width): extra tokens for each of the first blocks."""
TEXT = "text_prompts"
"""(blocks, tokens, width): they stand in for the words before the class name."""

_NORMS = {
    name: Norm(f"generator.{name}.weight", f"generator.{name}.bias", 1e-5)
    for name in ("prompts", "patches", "mlp")
}
_LINEARS = {
    name: Linear(f"generator.{name}.weight", f"generator.{name}.bias")
    for name in ("query", "key", "value", "output", "up", "down")
}
_MLP_RATIO = 4


def new_generator(width: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Initial weights of the instance-wise prompt generator."""
    tensors: dict[str, Tensor] = {}
    for norm in _NORMS.values():
        tensors |= {norm.weight: torch.ones(width), norm.bias: torch.zeros(width)}
    shapes = {"up": (_MLP_RATIO * width, width), "down": (width, _MLP_RATIO * width)}
    for name, linear in _LINEARS.items():
        weight = nn.init.xavier_uniform_(torch.empty(shapes.get(name, (width, width))), generator=generator)
        tensors |= {linear.weight: weight, f"generator.{name}.bias": torch.zeros(len(weight))}
    return tensors


def first_prompts(add_ons: Weights) -> Tensor | None:
    return add_ons[VISION][0] if VISION in add_ons else None


def prompt_layer(add_ons: Weights, tower: Tower, depth: int, tokens: Tensor) -> Tensor:
    """The tokens as the layer at `depth` reads them: with its own prompts in place of the last ones."""
    if VISION not in add_ons:
        return tokens
    blocks, count, _ = add_ons[VISION].shape
    picture = tokens[:, :-count]
    if depth == tower.pool_depth and tower.pool.probe:
        return picture  # an attention head would average the prompts in as if they were patches
    if depth >= blocks:
        return tokens
    prompts = tokens[:, -count:] if depth == 0 else add_ons[VISION][depth].expand(len(tokens), -1, -1)
    if depth == blocks - 1 and _LINEARS["query"].weight in add_ons:
        patches = picture[:, 1:] if tower.stem.class_token else picture
        prompts = _generate(add_ons, prompts, patches, tower.pool.attention.heads)
    return torch.cat([picture, prompts], dim=1)


def _generate(add_ons: Weights, prompts: Tensor, patches: Tensor, heads: int) -> Tensor:
    """InstaPG: the prompts attend to this picture's patches."""
    attention = Attention(_LINEARS["query"], _LINEARS["key"], _LINEARS["value"], _LINEARS["output"], heads)
    asking = _NORMS["prompts"](add_ons, prompts)
    mixed = _NORMS["mlp"](add_ons, asking + attention(add_ons, asking, _NORMS["patches"](add_ons, patches)))
    hidden = _LINEARS["up"](add_ons, mixed)
    return mixed + _LINEARS["down"](add_ons, hidden * torch.sigmoid(1.702 * hidden))


def placeholder_templates(add_ons: Weights, templates: Sequence[str]) -> Sequence[str]:
    """Learned text prompts take the template's place: one word holds the room for each."""
    return ["the " * add_ons[TEXT].shape[1] + "{}."] if TEXT in add_ons else templates


def require_room_in_text(library: Library, count: int) -> None:
    """A class name that is cut off would leave all classes with the same text."""
    most = library.tokenize(["the"]).shape[1] // 2
    if count > most:
        raise OvduError(f"prompt_tokens is {count}, which leaves class names no room. Give {most} at most.")


@contextmanager
def prompted_text(add_ons: Weights, library: Library) -> Iterator[None]:
    """Inside the block, the text tower reads the learned prompts over the placeholder words."""
    with ExitStack() as hooks:
        if TEXT in add_ons:
            first, second = library.tokenize(["the", "of"])
            start = int((first != second).nonzero()[0])  # after the start token, if the model has one
            for block, prompts in zip(library.text_blocks, add_ons[TEXT], strict=False):
                hooks.enter_context(block.register_forward_pre_hook(partial(_overwrite, prompts, start)))
        yield


def _overwrite(prompts: Tensor, start: int, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    tokens = arguments[0].clone()
    tokens[:, start : start + len(prompts)] = prompts
    return (tokens, *arguments[1:])
