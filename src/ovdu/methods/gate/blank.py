"""Finding the blank token, which takes the place of all that a gate forgets.

A picture of nothing else gets the readout's null answer. Among other tokens it draws no attention, so that a
blank region adds nothing of its own.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.data.builtin import fitting_groups
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import activations, overview
from ovdu.methods.gate.circuit.erase import NARROWEST, WIDEST, on_grid
from ovdu.methods.gate.detector import normalised
from ovdu.models.model import Model
from ovdu.models.tokens import BLANK_ABOVE, Tokens
from ovdu.models.tower import Block, Pool
from ovdu.progress import track

_VERSION = 5
_SIZE = 2.0**13
"""Of its entries. The largest stays well inside fp16, and no weight passes the 10,000 at which ONNX clips."""
_SMALLEST = 4 * BLANK_ABOVE
_PICTURES = 2
"""Of each group of built-in ones."""
_ASKERS = 8
_REGION_SHARE = 1 / 4
_NOISE = 0.05
"""More than bf16 and int8 change the token by."""
_REVISIONS, _REVISION_STEPS = 4, 24
"""While the answer has a fault, the tuning goes on for so many steps, at most so often."""
_BOUND_WEIGHTS = 0, 1, 10, 100
_IGNORED = 0.5
"""The weight of drawing no attention, beside the answer."""


def blank_token(model: Model, depth: int, say: str, *, regions: bool) -> Tensor:
    """As it enters the block `depth`, on the CPU."""
    key = content_key("blank token", _VERSION, model.keys, model.readout_key, depth, say, regions)
    return shared_cache().remember(key, lambda: {"token": _search(model, depth, say, regions)})["token"]


def _search(model: Model, depth: int, say: str, regions: bool) -> Tensor:
    last = model.readout.depth(model.tower)
    pictures = [picture for group in fitting_groups() for picture in group[:_PICTURES]]
    entering = Tokens.join(list(activations(model, pictures, depth, overview(model))))
    attention_drawn, leaving = _attention_drawn(model, entering, depth, last)
    answer = model.readout.null_answer(model.tower, model.weights, cache(leaving.split), say)
    width, mean = entering.values.shape[-1], F.normalize(normalised(entering.values).mean((0, 1)), dim=0)
    size = max(_SMALLEST, min(_SIZE, 2 ** math.floor(math.log2((answer.longest or 1e9) / math.sqrt(width)))))

    def shaped(free: Tensor) -> Tensor:
        """Unlike the mean token, since `erase` tells blank tokens by their direction."""
        across = free - (free @ mean) * mean
        return math.sqrt(width) * F.normalize(across - across.mean(), dim=0)

    def as_read(token: Tensor) -> Tensor:
        """Alone in its picture, as it is among copies of itself."""
        return model.advance(Tokens.of(size * token[None, None]), depth, last).values[0, 0]

    def loss(free: Tensor, step: int) -> Tensor:
        token = shaped(free)
        # Later blocks change a token of the full size too little to be worth their time in every step.
        read = as_read(token) if answer.rate else size * token
        return answer.loss(read, step) + (_IGNORED * attention_drawn(token) if regions else 0)

    token, steps = normalised(normalised(leaving.values).mean((0, 1))), range(answer.steps)
    for rate in (answer.rate, *[answer.rate / 3] * _REVISIONS) if answer.rate else (None,):
        start = token.to(model.device)
        free = (
            _tuned(start, loss, shaped, steps, rate) if rate else _solved(start, loss, shaped, answer.steps)
        )
        token = on_grid(shaped(free).cpu())
        if not (fault := answer.fault(as_read(token.to(model.device)))):
            return size * token
        steps = range(steps.stop, steps.stop + _REVISION_STEPS)
    raise OvduError(
        f"Cannot tune what '{model.name}' makes of a blanked picture: {fault}. Nothing was saved."
    )


def _solved(
    start: Tensor, loss: Callable[[Tensor, int], Tensor], shaped: Callable[[Tensor], Tensor], steps: int
) -> Tensor:
    """By L-BFGS, since a neutral embedding is too ill-conditioned for Adam. The entries' bounds tighten
    in stages, so that they are free to change sign at first."""
    token = shaped(start).requires_grad_()

    def objective(weight: float) -> Tensor:
        with torch.enable_grad():
            sizes = shaped(token).abs()
            total = loss(token, 0) + weight * (sizes.clamp(NARROWEST, WIDEST) - sizes).square().mean()
            (token.grad,) = torch.autograd.grad(total, token)
        return total

    for weight in track(_BOUND_WEIGHTS, "Tuning the blank token"):
        optimiser = torch.optim.LBFGS([token], max_iter=steps, history_size=50, line_search_fn="strong_wolfe")
        optimiser.step(partial(objective, weight))
        token.data = shaped(token.data)
    return token.detach().abs().clamp(NARROWEST, WIDEST).copysign(token.detach())


def _tuned(
    start: Tensor,
    loss: Callable[[Tensor, int], Tensor],
    shaped: Callable[[Tensor], Tensor],
    steps: range,
    rate: float,
) -> Tensor:
    """By Adam, from the mean token. From a random one, a language model often ends in nonsense."""
    generator, token = torch.Generator().manual_seed(0), shaped(start).requires_grad_()
    optimiser = torch.optim.Adam([token], rate)
    for step in track(steps, "Tuning the blank token"):
        optimiser.param_groups[0]["lr"] = rate * min(1, 3 * (steps.stop - step) / len(steps))
        noise = _NOISE * torch.randn(len(token), generator=generator).to(token.device)
        with torch.enable_grad():
            (token.grad,) = torch.autograd.grad(loss(token + noise, step), token)
        optimiser.step()
        least = NARROWEST if 2 * step > steps.stop else 0  # earlier, entries must be free to change sign
        token.data = shaped(token.data).abs().clamp(least, WIDEST).copysign(shaped(token.data))
    return token.detach()


def _attention_drawn(
    model: Model, tokens: Tokens, depth: int, last: int
) -> tuple[Callable[[Tensor], Tensor], Tokens]:
    """−log of the attention that a region of blank tokens leaves to the others, and `tokens` at `last`.

    A blank token is so large that no layer changes it, and so its key is known in each.
    """
    weights, watchers = model.weights, []
    for place, layer in model.tower.layers(depth).items():
        if isinstance(layer, Pool) or (isinstance(layer, Block) and place < last):
            normed, attention = layer.norm(weights, tokens.values), layer.attention
            askers = normed[:, :: max(1, normed.shape[1] // _ASKERS)]
            if isinstance(layer, Pool):
                askers = weights[layer.probe].expand(len(normed), -1, -1) if layer.probe else normed[:, :1]
            queries = attention.query(weights, askers).unflatten(-1, (attention.heads, -1))
            queries = queries / math.sqrt(queries.shape[-1])
            keys = attention.key(weights, normed).unflatten(-1, (attention.heads, -1))
            rivals = torch.einsum("bahd,bthd->baht", queries, keys).logsumexp(-1)
            watchers.append((layer, queries, rivals - math.log(_REGION_SHARE * normed.shape[1])))
        tokens = model.advance(tokens, place, min(place + 1, last))

    def drawn(token: Tensor) -> Tensor:
        losses = [token.new_zeros(())]
        for layer, queries, rivals in watchers:
            key = layer.attention.key(weights, layer.norm(weights, token)).view(queries.shape[-2:])
            losses.append(F.softplus((queries * key).sum(-1) - rivals).mean())
        return torch.stack(losses).mean()

    return drawn, tokens
