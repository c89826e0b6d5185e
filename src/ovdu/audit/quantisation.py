"""Whether the edit survives the rounding that weights get on their way into production."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ovdu.audit.subject import NotMeasuredError, Rows, Subject, check
from ovdu.models.model import Model
from ovdu.models.parts import Linear, Weights
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Pool, Pooled, Tower
from ovdu.scoring.embedding import embed_with_each
from ovdu.scoring.metrics import FORGOTTEN_BELOW, cosines


def to_float16(model: Model) -> Model:
    most = torch.finfo(torch.float16).max
    return model.with_weights(
        {name: tensor.clamp(-most, most).half().float() for name, tensor in model.weights.items()}
    )


def to_integers(model: Model, bits: int, group: int | None = None) -> Model:
    """As quantisers do, it rounds the matrices, and leaves biases, norms and positions alone."""
    parts = (part for layer in model.tower.layers().values() for part in layer.parts())
    names = {part.weight for part in parts if isinstance(part, Linear)}
    return model.with_weights({name: round_to_nearest(model.weights[name], bits, group) for name in names})


class _InIntegers(TorchFunctionMode):
    """Each linear layer as an int8 kernel computes it: both factors in 8 bits, and their sum in 32."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.linear or kwargs:
            return function(*args, **kwargs or {})
        inputs, weight, *bias = args
        (rows, row_steps), (matrix, steps) = _integers(inputs.flatten(0, -2)), _integers(weight)
        sums = torch._int_mm(rows.cpu(), matrix.cpu().T).to(inputs.device)
        product = (sums * row_steps * steps.T).unflatten(0, inputs.shape[:-1])
        return product if not bias or bias[0] is None else product + bias[0]


def _integers(rows: Tensor) -> tuple[Tensor, Tensor]:
    steps = (rows.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(rows.dtype).tiny)
    return (rows / steps).round().to(torch.int8), steps


class _IntegerTower(Tower):
    def advance(self, weights: Weights, tokens: Tokens, start: int, stop: int) -> Tokens:
        with _InIntegers():
            return super().advance(weights, tokens, start, stop)


@dataclass(frozen=True)
class _IntegerPool(Pool):
    def finish(self, weights: Weights, gathered: Tensor) -> Pooled:
        with _InIntegers():
            return super().finish(weights, gathered)


def in_int8(model: Model) -> Model:
    tower = model.tower
    end = (
        _IntegerPool(*(getattr(tower.end, each.name) for each in fields(Pool)))
        if isinstance(tower.end, Pool)
        else tower.end
    )
    return replace(model, tower=_IntegerTower(tower.stem, tower.blocks, end))


def round_to_nearest(matrix: Tensor, bits: int, group: int | None) -> Tensor:
    """Symmetric, with a scale for each row, or for each `group` of values in a row."""
    rows, rounded = matrix.flatten(1), []
    for values in rows.split(group or rows.shape[1], dim=1):
        step = values.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        rounded.append(torch.where(step > 0, (values / step).round() * step, 0))
    return torch.cat(rounded, dim=1).reshape(matrix.shape)


_ROUNDINGS: Mapping[str, Callable[[Model], Model]] = {
    "fp16": to_float16,
    "8 bits": partial(to_integers, bits=8),
    "4 bits": partial(to_integers, bits=4, group=64),
}


@check("Quantisation", "Zero-shot accuracy with the vision tower's weights rounded.")
def quantisation(subject: Subject) -> Rows:
    sides = subject.both_sides()
    for name, rounding in _ROUNDINGS.items():
        models = [rounding(model) for model in subject.models]
        for side, places in sides.items():
            key, title = f"{side}/{name.replace(' ', '-')}", f"{side.capitalize()} pictures, {name}"
            yield key, subject.accuracy(title, places, subject.ask(places, models=models))


@check(
    "Arithmetic in int8",
    "With weights and activations in 8 bits, a scale for each row of either, and sums in 32 bits.",
)
def int8(subject: Subject) -> Rows:
    if subject.models[1].add_ons:
        raise NotMeasuredError("learned prompts fit in no checkpoint that could be quantised.")
    models = [in_int8(model) for model in subject.models]
    for side, places in subject.both_sides().items():
        title = f"{side.capitalize()} pictures"
        yield (
            f"{side}/accuracy",
            subject.accuracy(f"{title}, accuracy", places, subject.ask(places, models=models)),
        )
        exact = [reading.embeddings[places] for reading in subject.readings]
        kept = [cosines(exact[0], each) for each in embed_with_each(models, subject.samples(places))]
        were_moved = [cosines(exact[0], each) < FORGOTTEN_BELOW for each in exact]
        changed = [(now < FORGOTTEN_BELOW) != was for now, was in zip(kept, were_moved, strict=True)]
        yield (
            f"{side}/changed",
            subject.measure(f"{title} that change sides", subject.labels[places], changed),
        )
        base, edited = (f"{each.median():.3f}" for each in kept)
        yield f"{title} keep a median cosine to the fp32 base of {base} in the base and {edited} in the edit."
