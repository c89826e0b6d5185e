"""The test that a model must pass as it loads: finite weights, and finite scores for one picture."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ovdu.errors import OvduError, a_few
from ovdu.models.devices import SMALLER_MODEL, explaining_memory
from ovdu.models.model import Model
from ovdu.models.readout import TextReadout
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS

_SIZES = (61, 43), (43, 97)
"""A wide and a tall size that no tower takes, so that the processor must resize or crop both."""
_PROMPTS = "a dog", "a photo of the horse."


class _OnePicture(NamedTuple):
    """The `Pictures` protocol for a single picture, without the cache."""

    name: str
    output: dict[str, Tensor]

    @property
    def embeddings(self) -> Tensor:
        return self.output["embedding"][None].cpu()

    def text(self, tower: TextReadout, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        features = tower.encode(tower.tokenize(names, templates)[:, 0]).cpu()
        if torch.allclose(features[0], features[1], atol=1e-6):
            raise OvduError(
                f"The text tower of '{self.name}' makes the same of every prompt, so its tokenizer or its "
                "eos_token_id does not fit it. Copy those from the model that it was made from."
            )
        return features

    def each(self, asked: object, ask: Callable[[Tensor, tuple[int, int] | None], Tensor]) -> Tensor:
        return ask(self.output["features"], None)[None].cpu()


@torch.no_grad()
@explaining_memory(SMALLER_MODEL)
def require_working(model: Model) -> None:
    # One picture and prompt reach few rows of an embedding table, so every tensor is looked at too.
    tensors = model.library.native.named_parameters()
    if faulty := [name for name, each in tensors if not torch.stack(each.aminmax()).isfinite().all()]:
        raise _not_finite(model, f"has NaN or infinite weights in {a_few(faulty)}")
    tokens = model.advance(_fitting_pixels(model), PIXELS, model.readout.depth(model.tower))
    (output,) = model.readout.read(model.tower, model.weights, tokens)
    if not output["embedding"].isfinite().all():
        raise _not_finite(model, "gives non-finite embeddings of a picture")
    if not model.readout.probabilities(_OnePicture(model.name, output), _PROMPTS, ["{}"]).isfinite().all():
        raise _not_finite(model, f"gives non-finite scores, from its {model.readout.reader} or their scale")


def _not_finite(model: Model, fault: str) -> OvduError:
    return OvduError(
        f"The model '{model.name}' {fault}. Use a checkpoint from before its training or conversion went "
        "wrong."
    )


def _fitting_pixels(model: Model) -> Tokens:
    """Check that the processor makes pictures of the size that the tower takes, and return one tile."""
    stem, grey = model.tower.stem, Image.linear_gradient("L").convert("RGB")
    patch = model.weights[stem.patches.weight].shape[-1]
    patches = model.tower.tokens_per_tile(model.weights) - bool(stem.class_token)
    made = [model.library.preprocess(grey.resize(size)).values[-1:] for size in _SIZES]
    for size, pixels in zip(_SIZES, made, strict=True):
        height, width = pixels.shape[-2:]
        if (height // patch) * (width // patch) != patches or pixels.shape != made[0].shape:
            side = math.isqrt(patches) * patch
            raise OvduError(
                f"The processor of '{model.name}' turns a picture of {size[0]}×{size[1]} pixels into "
                f"{width}×{height}, and its tower reads {patches} patches, as in {side}×{side}. Mend the "
                "processor's size and crop, or copy its files from the model that it was made from."
            )
        if not pixels.isfinite().all():
            raise OvduError(
                f"The processor of '{model.name}' makes non-finite pixels. Mend its mean and std."
            )
    return Tokens.of(made[0]).to(model.device)
