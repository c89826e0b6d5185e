"""Whether the edit survives the rounding that weights get on their way into production."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from ovdu.audit.subject import Rows, Subject, check
from ovdu.models.model import Model
from ovdu.models.parts import Linear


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
    sides = {"forget": subject.forget}
    if subject.names:  # a rounding that ruins the whole model would pass for forgetting
        sides["retain"] = subject.retained[:: max(1, len(subject.retained) // len(subject.forget))]
    for name, rounding in _ROUNDINGS.items():
        models = [rounding(model) for model in subject.models]
        for side, places in sides.items():
            key, title = f"{side}/{name.replace(' ', '-')}", f"{side.capitalize()} pictures, {name}"
            yield key, subject.accuracy(title, places, subject.ask(places, models=models))
