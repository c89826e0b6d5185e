"""Tuning the blank token c v, which replaces every token that a gate forgets.

A picture of blank tokens alone must get a null answer: a neutral embedding from a contrastive model, no box
from a detector, and an abstention from a generative model. For regions, the token must also draw little
attention from other tokens. No picture of the user's is used.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.data.builtin import fitting_groups
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import activations, overview
from ovdu.methods.gate.abstention import Abstention, longest_token
from ovdu.methods.gate.token_data import normalised
from ovdu.models.model import Model
from ovdu.models.readout import BoxReadout
from ovdu.models.tokens import BLANK_ABOVE, Tokens
from ovdu.models.tower import Block, Pool
from ovdu.progress import track, warn

_VERSION = 5  # of the cached tokens
_SIZE = 2.0**13  # c. The entries stay well inside fp16, and no weight passes the 10,000 at which ONNX clips
SMALLEST_ENTRY, LARGEST_ENTRY = 0.25, 3.5  # of |v|. Rounding in smaller ones would not hide what is left of x
_GRID = 32  # entries of v are multiples of 1/32, which bf16 holds exactly
_BOUND_WEIGHTS = 0, 1, 10, 100  # the bounds on |v| tighten in stages, so that entries can first change sign
_NOISE = 0.05  # added to v in tuning. It is more than bf16 and int8 change it by
_RETRIES, RETRY_STEPS = 4, 24  # while the answer has a fault, the tuning goes on
_ATTENTION_WEIGHT = 0.5  # of the loss on the attention that a region draws, beside the answer's
_REGION_SHARE, _QUERIES = 1 / 4, 8  # that loss is for a region of this size, and so many queries a picture

_NOUNS = (
    "bird boat chair tree child street cake mountain shoe cat train flower bridge river spoon doctor "
    "castle robot map apple crowd snake piano window storm football lamp beach diagram sheep kitchen rocket "
    "tiger monkey cow puppy pony zebra fish insect girl farmer face baby tower cottage school truck bicycle "
    "drum trumpet phone hammer cup book shirt hat bread forest desert logo toy ball flag"
)
_FORMS = (
    *("a photo of a {}.", "{}", "a drawing of a {}.", "a blurry picture of a small {} at night"),
    *("red {} on a white background", "how to find a cheap {}"),
)
TUNING_PROMPTS = tuple(_FORMS[index % len(_FORMS)].format(noun) for index, noun in enumerate(_NOUNS.split()))


class NullAnswer(Protocol):
    """An objective for a `token`, (width,), that fills a whole tile where the readout reads the tower."""

    steps: int
    rate: float | None
    """Adam's learning rate. None for a deterministic loss, which L-BFGS minimises."""

    def loss(self, token: Tensor, step: int) -> Tensor: ...

    def fault(self, token: Tensor) -> str | None:
        """None if the answer holds on held-out inputs. Otherwise, what the model does instead."""


class NeutralEmbedding:
    """An embedding that has one low cosine to every text, so that it prefers no label.

    A text embedding is a linear map of a layer norm's output, and so hardly varies in a few directions. An
    embedding along those has the same cosine to any prompt, whether or not it was tuned on.
    """

    steps = 150
    rate: float | None = None
    _LENGTH = 0.6  # beside a picture's embedding. Only a short one reaches those directions
    _UNSEEN = 10  # the weight of all directions that the text head can reach, beside the tuning prompts'
    _VARIANCE, _NORM = 1000, 100  # loss weights, beside the mean cosine. A spread of 0.01 is a whole logit
    _MOST_ALIKE = 0.7  # the cosine to an ordinary picture at which it would turn up in searches

    def __init__(self, model: Model, ordinary: Tokens) -> None:
        text, self._pool = model.text, partial(model.tower.pool, model.weights)
        self._pictures = self._pool(ordinary).embedding
        self._prompts = text.encode(text.tokenize(TUNING_PROMPTS, ["{}"])[:, 0])
        # The text head as a matrix on a normalised input: the projection without its bias, after the gain.
        head = text.projection(F.pad(torch.eye(text.width, device=model.device), (0, 0, 0, 1)))
        matrix = (head[:-1] - head[-1]).T * text.final_norm.weight
        self._head = matrix - matrix.mean(1, keepdim=True)

    def _embed(self, token: Tensor) -> Tensor:
        return self._pool(Tokens.of(token[None, None])).embedding[0]

    def loss(self, token: Tensor, step: int) -> Tensor:
        embedding = self._embed(token) / (self._LENGTH * self._pictures.norm(dim=1).median())
        cosines = self._prompts @ embedding
        reached = (embedding @ self._head).square().sum() / self._head.square().sum()
        variance = cosines.var() + self._UNSEEN * (reached * self._prompts.var(0).sum())
        loss: Tensor = self._VARIANCE * variance + cosines.mean() + self._NORM * (embedding.norm() - 1) ** 2
        return loss

    def fault(self, token: Tensor) -> str | None:
        cosine = float(F.cosine_similarity(self._embed(token), self._pictures, dim=-1).max())
        return (
            None if cosine < self._MOST_ALIKE else f"it has a cosine of {cosine:.2f} to an ordinary picture"
        )


class NoBox:
    """A blank patch gets no box for any query, under a blank class token or an ordinary one.

    A patch's logit is (cosine + shift) · scale, with a positive scale. No cosine is above 1, so
    (1 + shift) · scale bounds it for every text, and for a picture that is used as the query too.
    """

    steps = 300
    rate: float | None = 0.1
    _WANTED_LOGIT = -12.0
    _HIGHEST_SCORE = 0.01  # a tenth of the threshold from which the library draws boxes
    _NOISE = 2.0  # on the class tokens, in their standard deviations. It stands for all other pictures

    def __init__(self, model: Model, readout: BoxReadout, ordinary: Tokens) -> None:
        self._native, self._consumed = readout.native, partial(readout.consumed, model.tower, model.weights)
        self._class_tokens = normalised(ordinary.values[:, 0])

    def _heads(self, token: Tensor, class_tokens: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """A blank patch's shift, raw scale and, in OWLv2, objectness. Row 0 has a blank class token too."""
        firsts = torch.cat([token[None], class_tokens])
        features = self._consumed(Tokens.of(torch.stack([firsts, token.expand_as(firsts)], dim=1))).values
        native, head = self._native, self._native.class_head
        objectness = [native.objectness_head(features)] if hasattr(native, "objectness_head") else []
        return head.logit_shift(features), head.logit_scale(features), objectness

    def loss(self, token: Tensor, step: int) -> Tensor:
        tuning = self._class_tokens[2:].repeat(8, 1)  # the first two are held out for `fault`
        noise = torch.randn(tuning.shape, generator=torch.Generator().manual_seed(step)).to(tuning.device)
        shift, scale, objectness = self._heads(token, tuning + self._NOISE * tuning.std(0) * noise)
        # Each factor has its own goal. Their product could settle at a scale of 0, where every score is ½.
        excess = [shift + 2, -self._WANTED_LOGIT - scale, *(each - self._WANTED_LOGIT for each in objectness)]
        losses = torch.stack([F.softplus(each) for each in excess]).sum(0)
        return losses[0].mean() + losses[1:].mean()

    def fault(self, token: Tensor) -> str | None:
        shift, scale, objectness = self._heads(token, self._class_tokens)
        bound = (1 + shift) * (F.elu(scale) + 1)
        scores = torch.cat([bound, *objectness], dim=1).flatten(1).amax(1).sigmoid()
        if (whole := float(scores[0])) >= self._HIGHEST_SCORE:
            return f"it may get a box with a score of {whole:.2f}"
        # A false box on a region tells nothing of what was there, so it is no reason to refuse the gate.
        if (score := float(scores.max())) >= self._HIGHEST_SCORE:
            warn(f"In this detector, a blanked region may get a false box with a score of up to {score:.2f}.")
        return None


def blank_token(model: Model, depth: int, say: str, *, regions: bool) -> Tensor:
    """The token as it enters the block `depth`, on the CPU. It is cached for each model."""
    key = content_key("blank token", _VERSION, model.keys, model.readout_key, depth, say, regions)
    return shared_cache().remember(key, lambda: {"token": _search(model, depth, say, regions)})["token"]


def _search(model: Model, depth: int, say: str, regions: bool) -> Tensor:
    last, width = model.readout.depth(model.tower), model.tower.width(model.weights)
    pictures = [picture for group in fitting_groups() for picture in group[:2]]
    entering = Tokens.join(list(activations(model, pictures, depth, overview(model))))
    attention_loss, leaving = _attention_loss(model, entering, depth, last)
    answer, size = _null_answer(model, leaving, say)
    mean = F.normalize(normalised(entering.values).mean((0, 1)), dim=0)

    def project(free: Tensor) -> Tensor:
        """Normalised, and orthogonal to the mean token, since the circuit knows blank tokens by direction."""
        across = free - (free @ mean) * mean
        return math.sqrt(width) * F.normalize(across - across.mean(), dim=0)

    def as_read(token: Tensor) -> Tensor:
        """One token alone passes through attention as it does among copies of itself."""
        return model.advance(Tokens.of(size * token[None, None]), depth, last).values[0, 0]

    def loss(free: Tensor, step: int) -> Tensor:
        token = project(free)
        # Later blocks change a token of the full size too little to be worth running in each step of L-BFGS.
        read = as_read(token) if answer.rate else size * token
        return answer.loss(read, step) + (_ATTENTION_WEIGHT * attention_loss(token) if regions else 0)

    # The start is the mean token. From a random one, a language model often ends in nonsense.
    token, steps = normalised(normalised(leaving.values).mean((0, 1))), range(answer.steps)
    for rate in (answer.rate, *[answer.rate / 3] * _RETRIES) if answer.rate else (None,):
        start = project(token.to(model.device))
        free = (
            _adam(start, loss, project, steps, rate) if rate else _lbfgs(start, loss, project, answer.steps)
        )
        token = on_grid(project(free).cpu())
        if not (fault := answer.fault(as_read(token.to(model.device)))):
            return size * token
        steps = range(steps.stop, steps.stop + RETRY_STEPS)
    raise OvduError(
        f"Cannot tune what '{model.name}' makes of a blanked picture: {fault}. Nothing was saved."
    )


def _null_answer(model: Model, ordinary: Tokens, say: str) -> tuple[NullAnswer, float]:
    """The objective for this kind of model, and c. `ordinary` are some pictures as the readout reads them."""
    if model.readout.has_one_embedding:
        return NeutralEmbedding(model, ordinary), _SIZE
    if isinstance(model.readout, BoxReadout):
        return NoBox(model, model.readout, ordinary), _SIZE
    readout, (count, width) = model.language, ordinary.values.shape[1:]
    features = partial(readout.features, model.tower, model.weights)

    def of_token(token: Tensor) -> Tensor:
        return features(Tokens.of(token.expand(1, count, width)))

    answer = Abstention(readout.language_model, say, of_token, list(map(features, ordinary.split())))
    if readout.tap.is_normed:
        return answer, _SIZE
    fitting = 2 ** math.floor(math.log2(longest_token(of_token, width, model.device) / math.sqrt(width)))
    return answer, max(4 * BLANK_ABOVE, min(_SIZE, fitting))


_Loss = Callable[[Tensor, int], Tensor]
_Projection = Callable[[Tensor], Tensor]


def _lbfgs(token: Tensor, loss: _Loss, project: _Projection, steps: int) -> Tensor:
    """A neutral embedding is too ill-conditioned for Adam. The bounds on the entries are a penalty here."""
    token.requires_grad_()

    @torch.enable_grad()
    def objective(weight: float) -> Tensor:
        sizes = project(token).abs()
        total = loss(token, 0) + weight * (sizes.clamp(SMALLEST_ENTRY, LARGEST_ENTRY) - sizes).square().mean()
        (token.grad,) = torch.autograd.grad(total, token)
        return total

    for weight in track(_BOUND_WEIGHTS, "Tuning the blank token"):
        optimiser = torch.optim.LBFGS([token], max_iter=steps, history_size=50, line_search_fn="strong_wolfe")
        optimiser.step(partial(objective, weight))
        token.data = project(token.data)
    return token.detach().abs().clamp(SMALLEST_ENTRY, LARGEST_ENTRY).copysign(token.detach())


def _adam(token: Tensor, loss: _Loss, project: _Projection, steps: range, rate: float) -> Tensor:
    """Projected gradient descent. The lower bound holds from half-way, so that entries can change sign."""
    generator, optimiser = torch.Generator().manual_seed(0), torch.optim.Adam([token.requires_grad_()], rate)
    for step in track(steps, "Tuning the blank token"):
        optimiser.param_groups[0]["lr"] = rate * min(1, 3 * (steps.stop - step) / len(steps))
        noise = _NOISE * torch.randn(len(token), generator=generator).to(token.device)
        with torch.enable_grad():
            (token.grad,) = torch.autograd.grad(loss(token + noise, step), token)
        optimiser.step()
        least, projected = SMALLEST_ENTRY if 2 * step > steps.stop else 0, project(token.data)
        token.data = projected.abs().clamp(least, LARGEST_ENTRY).copysign(projected)
    return token.detach()


def on_grid(token: Tensor) -> Tensor:
    """The nearby v whose entries are multiples of 1/32, and whose mean and variance are exactly 0 and 1."""
    steps = (_GRID * F.layer_norm(token, token.shape)).round().long()
    steps[: abs(int(steps.sum()))] -= steps.sum().sign()
    for _ in range(len(steps)):
        if not (lacking := len(steps) * _GRID**2 - int(steps.square().sum())):
            return steps / _GRID
        # Raising an entry a and lowering an entry b keeps the sum, and adds 2 (a − b + 1) to the squares.
        changes = 2 * (steps[:, None] - steps + 1) + 4 * _GRID**2 * torch.eye(len(steps), dtype=torch.long)
        raised, lowered = divmod(int((changes - lacking).abs().argmin()), len(steps))
        steps[raised] += 1
        steps[lowered] -= 1
    raise OvduError("Tuning gave no usable blank token. Check that the model's weights are sound.")


def _attention_loss(model: Model, tokens: Tokens, depth: int, last: int) -> tuple[_Projection, Tokens]:
    """A loss, −log of the attention that a blank region leaves to the other tokens; and `tokens` at `last`.

    A blank token is so large that no layer changes it, so its key in each layer needs no forward pass.
    """
    weights, layers = model.weights, []
    for index, layer in model.tower.layers(depth).items():
        if isinstance(layer, Pool) or (isinstance(layer, Block) and index < last):
            normed, attention = layer.norm(weights, tokens.values), layer.attention
            asking = normed[:, :: max(1, normed.shape[1] // _QUERIES)]
            if isinstance(layer, Pool):
                asking = weights[layer.probe].expand(len(normed), -1, -1) if layer.probe else normed[:, :1]
            queries = attention.query(weights, asking).unflatten(-1, (attention.heads, -1))
            queries = queries / math.sqrt(queries.shape[-1])
            keys = attention.key(weights, normed).unflatten(-1, (attention.heads, -1))
            others = torch.einsum("bahd,bthd->baht", queries, keys).logsumexp(-1)
            layers.append((layer, queries, others - math.log(_REGION_SHARE * normed.shape[1])))
        tokens = model.advance(tokens, index, min(index + 1, last))

    def loss(token: Tensor) -> Tensor:
        losses = [token.new_zeros(())]
        for layer, queries, others in layers:
            key = layer.attention.key(weights, layer.norm(weights, token)).view(queries.shape[-2:])
            losses.append(F.softplus((queries * key).sum(-1) - others).mean())
        return torch.stack(losses).mean()

    return loss, tokens
