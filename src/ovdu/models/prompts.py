"""Running a model with ADU's learned prompts, which are add-ons that no ordinary checkpoint can hold."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.models.parts import Attention, Linear, Norm, Weights
from ovdu.models.readout import TextReadout
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Pool, Tower

VISION = "vision_prompts"
"""(layers, tokens, width): extra tokens for each of some layers in a row."""
START = "prompt_start"
"""The depth of the first of those layers. It is 0 if absent."""
POOLED = "prompts_pooled"
"""Whether an attention head reads the prompts, as a class token always does. It does not if absent."""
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
        start, pooled = (int(tensors.get(name, 0)) for name in (START, POOLED))
        tower = model.library.tower
        tower = _PromptedTower(tower.stem, tower.blocks, tower.end, start, pooled=bool(pooled))
        model = replace(model, tower=tower)
    if TEXT in tensors:
        readout = _PromptedReadout(**vars(model.library.readout), prompts=model.weights[TEXT])
        model = replace(model, readout=readout)
    return model


@dataclass(frozen=True, kw_only=True)
class _PromptedPool(Pool):
    entering: Callable[[Weights, Tokens], Tokens]

    def gather(self, weights: Weights, tokens: Tokens) -> Tensor:
        return super().gather(weights, self.entering(weights, tokens))


@dataclass(frozen=True, kw_only=True)
class _PromptedTower(Tower):
    pooled: bool

    @property
    def pool(self) -> Pool:
        parts = {field.name: getattr(self.end, field.name) for field in fields(self.end)}
        return _PromptedPool(**parts, entering=partial(self._entering, depth=self.pool_depth))

    def added_tokens(self, weights: Weights, depth: int) -> int:
        return weights[VISION].shape[1] if depth > self.add_on_depth else 0

    def advance(self, weights: Weights, tokens: Tokens, start: int, stop: int) -> Tokens:
        for depth in range(start, stop):
            tokens = super().advance(weights, self._entering(weights, tokens, depth), depth, depth + 1)
        return tokens

    def _entering(self, weights: Weights, tokens: Tokens, depth: int) -> Tokens:
        """The tokens as the layer at `depth` reads them: with its own prompts in place of the last ones."""
        layers, place = len(weights[VISION]), depth - self.add_on_depth
        picture = tokens.values[:, : -self.added_tokens(weights, depth) or None]
        if depth == self.pool_depth and super().pool.probe and not self.pooled:
            return tokens.holding(picture)
        if not 0 <= place < layers:
            return tokens
        prompts = weights[VISION][place][None]
        if depth == 0 and self.stem.norm:
            prompts = self.stem.norm(weights, prompts)
        if place == layers - 1 and _LINEARS["query"].weight in weights:
            patches = picture[:, 1:] if self.stem.class_token else picture
            prompts = generate(weights, prompts, patches, super().pool.attention.heads)
        return tokens.holding(torch.cat([picture, prompts.expand(len(picture), -1, -1)], dim=1))


def generate(add_ons: Weights, prompts: Tensor, patches: Tensor, heads: int) -> Tensor:
    """InstaPG: the prompts attend to this picture's patches."""
    attention = Attention(_LINEARS["query"], _LINEARS["key"], _LINEARS["value"], _LINEARS["output"], heads)
    queries, patches = _NORMS["prompts"](add_ons, prompts), _NORMS["patches"](add_ons, patches)
    mixed = _NORMS["mlp"](add_ons, queries + attention.for_few_tokens(add_ons, queries, patches))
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
        """The prompts take the template's place: one placeholder word stands where each will go."""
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
