"""Learned prompts (ADU's): tensors that run beside a model's weights and fit in no ordinary checkpoint."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.models.parts import Linear, Norm, Weights
from ovdu.models.readout import TextReadout
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Tower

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


def prompted(model: Model, tensors: Weights) -> Model:
    """`model.with_weights`, with a tower and a readout that read any prompts among them."""
    model = model.with_weights(tensors)
    if VISION in tensors:
        model = replace(model, tower=_PromptedTower(**vars(model.library.tower)))
    if TEXT in tensors:
        readout = _PromptedReadout(**vars(model.library.readout), prompts=model.weights[TEXT])
        model = replace(model, readout=readout)
    return model


class _PromptedTower(Tower):
    def advance(self, weights: Weights, tokens: Tokens, start: int, stop: int) -> Tokens:
        for depth in range(start, stop):
            tokens = super().advance(weights, tokens, depth, depth + 1)
            tokens = tokens.holding(self._entering(weights, depth + 1, tokens.values))
        return tokens

    def _entering(self, weights: Weights, depth: int, values: Tensor) -> Tensor:
        """The tokens as the layer at `depth` reads them: with its own prompts in place of the last ones."""
        blocks, count, _ = weights[VISION].shape
        picture = values[:, :-count] if depth else values
        if depth == self.pool_depth and self.pool.probe:
            return picture  # an attention head would average the prompts in as if they were patches
        if depth >= blocks:
            return values
        prompts = weights[VISION][depth].expand(len(values), -1, -1)
        if depth == 0 and self.stem.norm:
            prompts = self.stem.norm(weights, prompts)
        if depth == blocks - 1 and _LINEARS["query"].weight in weights:
            patches = picture[:, 1:] if self.stem.class_token else picture
            prompts = generate(weights, prompts, patches, self.pool.attention.heads)
        return torch.cat([picture, prompts], dim=1)


def generate(add_ons: Weights, prompts: Tensor, patches: Tensor, heads: int) -> Tensor:
    """InstaPG: the prompts attend to this picture's patches."""
    asking, patches = _NORMS["prompts"](add_ons, prompts), _NORMS["patches"](add_ons, patches)
    query, key, value = (
        _LINEARS[name](add_ons, inputs).unflatten(-1, (heads, -1)).transpose(1, 2)
        for name, inputs in (("query", asking), ("key", patches), ("value", patches))
    )
    attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    mixed = _NORMS["mlp"](add_ons, asking + _LINEARS["output"](add_ons, attended))
    hidden = _LINEARS["up"](add_ons, mixed)
    return mixed + _LINEARS["down"](add_ons, hidden * torch.sigmoid(1.702 * hidden))


def require_room_in_text(readout: TextReadout, count: int) -> None:
    """A class name that is cut off would leave all classes with the same text."""
    most = readout.tokenizer(["the"]).shape[1] // 2
    if count > most:
        raise OvduError(f"prompt_tokens is {count}, which leaves class names no room. Give {most} at most.")


@dataclass(frozen=True, eq=False)
class _PromptedReadout(TextReadout):
    prompts: Tensor

    def tokenize(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """The prompts take the template's place: one word holds the room for each."""
        return super().tokenize(names, ["the " * self.prompts.shape[1] + "{}."])

    def encode(self, tokens: Tensor) -> Tensor:
        first, second = self.tokenizer(["the", "of"])
        start = int((first != second).nonzero()[0])  # after the start token, if the model has one
        with ExitStack() as hooks:
            for block, prompts in zip(self.blocks, self.prompts, strict=False):
                hooks.enter_context(block.register_forward_pre_hook(partial(_overwrite, prompts, start)))
            return super().encode(tokens)


def _overwrite(prompts: Tensor, start: int, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    tokens = arguments[0].clone()
    tokens[:, start : start + len(prompts)] = prompts
    return (tokens, *arguments[1:])
