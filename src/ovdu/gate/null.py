"""Finding the token that a gated picture turns into. That needs no picture of the user's."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.data.demo import draw_emoji
from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.models.null_answer import NullAnswer
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from ovdu.progress import track

_VERSION = 2
_ORDINARY = "🐈🚗🍎🌳🎺🧑"
_SERVED_SIZE = 2.0**15
_WIDEST = 2.5
"""In standard deviations. Every channel must be large to be erased, so none may stand out far."""
_NARROWEST = 0.5
"""The same, where no layer norm follows, and so no offset can lift the small channels for free."""
_OFFSET = 10
_NOISE = 0.05
"""More than bf16 and int8 change the token by."""


def null_token(model: Model, say: str) -> tuple[Tensor, float | None]:
    """The token, with entries up to 1, on the CPU; and the most that its length may be in fp16."""
    depth = model.readout.depth(model.tower)

    @cache
    @torch.no_grad()
    def ordinary() -> list[Tokens]:
        overviews = (model.library.preprocess(draw_emoji(each)).values[-1:] for each in _ORDINARY)
        return [model.advance(Tokens.of(pixels).to(model.device), PIXELS, depth) for pixels in overviews]

    def search() -> dict[str, Tensor]:
        answer = model.readout.null_answer(model.tower, model.weights, ordinary, say)
        token = _tuned(answer, Tokens.join(ordinary()).values)
        if fault := answer.fault(_served(token, answer)):
            raise OvduError(
                f"Cannot tune what '{model.name}' makes of a gated picture: {fault}. Nothing was saved. "
                + ("Give --say plainer or fewer words." if model.talks else "Use --set site=pool.")
            )
        return {"token": _lifted(token, answer).cpu(), "longest": torch.tensor(answer.longest or 0.0)}

    key = content_key("null token", _VERSION, model.keys, model.readout_key, say)
    found = shared_cache().remember(key, search)
    return found["token"], float(found["longest"]) or None


def null_direction(model: Model) -> Tensor:
    """The unit embedding that ranks last for any prompt."""
    key = content_key("null direction", _VERSION, model.readout_key)
    return shared_cache().remember(key, lambda: {"direction": model.text.null_direction()})["direction"]


def _tuned(answer: NullAnswer, ordinary: Tensor) -> Tensor:
    """By Adam, from the mean token. From a random one, SmolVLM often ends in nonsense."""
    generator, width, device = torch.Generator().manual_seed(0), ordinary.shape[-1], ordinary.device
    token = F.layer_norm(F.layer_norm(ordinary, (width,)).mean((0, 1)), (width,)).requires_grad_()
    optimiser = torch.optim.Adam([token], answer.rate)
    for step in track(range(answer.steps), "Tuning the answer for gated pictures"):
        optimiser.param_groups[0]["lr"] = answer.rate * min(1, 3 * (1 - step / answer.steps))
        noise = _NOISE * torch.randn(width, generator=generator).to(device)
        with torch.enable_grad():
            (token.grad,) = torch.autograd.grad(answer.loss(_served(token + noise, answer), step), token)
        optimiser.step()
        with torch.no_grad():
            least = _NARROWEST if answer.longest and 3 * step > answer.steps else 0
            token.copy_((token.abs() / token.square().mean().sqrt()).clamp(least, _WIDEST).copysign(token))
    return token.detach()


def _lifted(token: Tensor, answer: NullAnswer) -> Tensor:
    offset = 0 if answer.longest else _OFFSET
    return (token + offset) / (_WIDEST + offset)


def _served(token: Tensor, answer: NullAnswer) -> Tensor:
    lifted = _lifted(token, answer)
    return lifted * min(_SERVED_SIZE, (answer.longest or torch.inf) / float(lifted.detach().norm()))
