"""What the circuit must know of the residual stream that enters it: its statistics, and where it has room.

The circuit needs two kinds of room:

- **Signal directions** carry scores and logits from one block to the next. Retained tokens lose their own
  components along them, so they are directions in which tokens vary little and which the output hardly feels.
- **The layer-norm offset** o is a long constant vector in a few quiet channels. While it is in the stream, a
  layer norm divides every token by nearly the same number, |o| / √width, and so is linear in the token.

All is measured on built-in pictures alone, so that these weights reveal nothing about a user's pictures.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.evaluation.embedding import activations, overview
from ovdu.methods.gate.token_classifier import REGION, neighbours
from ovdu.methods.gate.token_data import built_in_rows, normalised
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.progress import track

_VERSION = 1  # of the cached statistics. Raise it with any change to how they are measured
_MOST_TOKENS, _GRADIENTS_PER_CHANNEL = 30_000, 6  # enough for width × width moments, and quick to read
_SIGNAL = 1 / 2  # a signal of 1, in token lengths. It is small, since quantisers spoil its removal
_CLEARANCE = 80  # that length counts as at least so many standard deviations of the tokens along a signal
_POOLED_LOGIT = 1 / 8  # a pooled logit of 1, in token lengths: about six times a token's own component
_OFFSET = 16  # the offset's least length, in token lengths. A layer norm is then linear to 0.2%
_OFFSET_ENTRY = 192  # some runtimes square a layer norm's input in fp16, which overflows from 256
_SENSITIVITY = 1 / 3  # its weight beside the variance. At 0, embeddings drift 5 to 70 times as far
_CLASS_TOKEN = 100  # the weight of the class token's sensitivity, where the other tokens' least is about 1
_SELF_ATTENTION = 0.5  # with more, an unusual token attends to itself alone, and its own score blanks it
_RIDGE = 1e-3  # the offset's channels are zeroed, so the regression's moments are singular without it


@dataclass(frozen=True)
class ResidualStream:
    """Ledgers store the fields under these names. A centred token has had its own mean subtracted."""

    centre: Tensor  # the mean of each channel of the centred tokens
    spread: Tensor  # and its standard deviation
    scale: Tensor  # what a layer norm typically divides by
    normal_centre: Tensor  # the mean of the normalised tokens
    normal_covariance: Tensor  # and their covariance
    offset: Tensor
    signals: Tensor  # (3, width): for the region score, the picture score and the logit
    spare: Tensor  # (head size − 1, width): the next best unit directions, for further gates' logits
    places: Tensor  # (head size, width): maps a token to features of its position, alike for neighbours

    @classmethod
    def of(cls, tokens: Tensor, sensitivity: Tensor, head_size: int) -> Self:
        """From `tokens`, (pictures, tokens, width), and the second moments of the output's gradient."""
        count, width = tokens.shape[1:]
        rows = tokens.flatten(0, 1)
        normal, rows = normalised(rows), rows - rows.mean(1, keepdim=True)
        centre, spread = rows.mean(0), rows.std(0).clamp(min=1e-6)
        covariance, length = rows.T.cov(), float(rows.norm(dim=1).median())
        if count > math.isqrt(count) ** 2:  # a class token is unlike the patches, and matters as much as all
            class_tokens = rows[::count] - centre
            covariance = covariance + class_tokens.T @ class_tokens / len(class_tokens)
        offset, channels = _offset(centre.square() + spread.square(), length)

        # A layer norm hides the direction of all ones, and the offset fills its channels.
        taken = torch.cat([torch.ones(1, width), torch.eye(width)[channels]]).double()
        free = torch.linalg.svd(taken).Vh[len(taken) :]
        # Later layers amplify the very quietest directions most, so low variance alone is not enough.
        varying, felt = (_relative(free @ each.double() @ free.T) for each in (covariance, sensitivity))
        directions = torch.linalg.eigh(varying + _SENSITIVITY * felt).eigenvectors[:, : 2 + head_size]
        quiet, spare = (directions.T @ free).float().index_fill(1, channels, 0).tensor_split([3])
        quiet = quiet.flip(0)  # every gate uses the last two signals, so they get the best directions
        signals = _SIGNAL * max(length, _CLEARANCE * float((rows @ quiet.T).std(0).max())) * quiet

        # Positions are read without the signals. Otherwise high-scoring tokens would attend to each other.
        blind = torch.eye(width) - quiet.T @ quiet
        standard = ((rows - centre) @ blind / spread).index_fill(1, channels, 0)
        places = _position_reader(standard, count, head_size) / spread @ blind
        moments = centre, spread, rows.std(1).median(), normal.mean(0), normal.T.cov()
        return cls(*moments, offset, signals, spare, places)

    def attention(self, tokens: Tensor) -> Tensor:
        """(pictures, tokens, tokens): the circuit's estimate of `neighbours`, from normalised tokens."""
        places = ((self.scale * picture.float() - self.centre) @ self.places.T for picture in tokens)
        return torch.stack([(each @ each.T).softmax(-1).half() for each in places])

    @property
    def normal_spread(self) -> Tensor:
        return self.normal_covariance.diagonal().sqrt().clamp(min=1e-3)

    @property
    def overflows_fp16(self) -> bool:
        return bool(self.offset.half().square().isinf().any())

    @property
    def divisor(self) -> Tensor:
        """What a layer norm divides by while the offset is in the stream."""
        return (self.offset.square().mean() + self.scale.square()).sqrt()

    def rescaled(self, tokens: Tensor) -> Tensor:
        """What such a linear layer norm makes of tokens, on the scale of normalised ones."""
        return (tokens - tokens.mean(-1, keepdim=True)) / self.scale

    def for_pooled(self, count: int) -> Self:
        """With only the signals that `count` pooled classifiers need, since tokens lose a little along each.

        They have no region score. The first one's logit shares the direction that token logits use later.
        """
        others = self.signals.index_fill(0, torch.tensor(REGION), 0)
        return replace(self, signals=torch.cat([others, self.signals[-1].norm() * self.spare[: count - 1]]))

    @property
    def logit_signals(self) -> Tensor:
        """(classifiers, width): what a pooled logit of 1 adds to a stream `for_pooled`."""
        token_length = float(self.scale) * math.sqrt(len(self.centre))
        return _POOLED_LOGIT * token_length * F.normalize(self.signals[2:])

    @property
    def readers(self) -> Tensor:
        """(signals, width): the dot product of each with its own signal is 1."""
        return self.signals / self.signals.square().sum(1, keepdim=True).clamp(min=1e-12)


def _offset(loudness: Tensor, length: float) -> tuple[Tensor, Tensor]:
    """The offset for tokens of that length, and its channels. Its signs alternate, so that its mean is 0."""
    pairs = min(math.ceil((_OFFSET * length / _OFFSET_ENTRY) ** 2 / 2), len(loudness) // 8)
    channels = loudness.argsort()[: 2 * pairs]
    # Where the tokens are too long for entries that fp16 can square, the gate must at least work in fp32.
    doublings = max(0, round(math.log2(_OFFSET * length / _OFFSET_ENTRY / math.sqrt(2 * pairs))))
    entries = _OFFSET_ENTRY * 2**doublings * torch.tensor([1.0, -1.0]).repeat(pairs)
    return torch.zeros(len(loudness)).index_put([channels], entries), channels


def _relative(moments: Tensor) -> Tensor:
    """Divided by one of its low eigenvalues, so that the quiet ends of two spectra can be compared."""
    low: Tensor = torch.linalg.eigvalsh(moments)[len(moments) // 16]
    return moments / low.clamp(min=1e-30)


def _position_reader(standard: Tensor, count: int, size: int) -> Tensor:
    """A ridge regression from tokens to features of their positions, whose dot products fall with distance.

    The features are the kernel principal components of the neighbourhoods. They are scaled so that a token's
    attention logit for itself is log(tokens / 14) + `_SELF_ATTENTION`, which gives its neighbourhood about
    the same share of the attention on any grid.
    """
    kernel = (neighbours(count) / neighbours(count).diagonal()[:, None]).sqrt()
    kernel = (kernel + kernel.T) / 2
    values, vectors = torch.linalg.eigh(kernel - kernel.mean(0) - kernel.mean(1)[:, None] + kernel.mean())
    features = (vectors * values.clamp(min=0).sqrt()).flip(1)[:, :size]
    wanted = F.pad(features, (0, size - features.shape[1])).repeat(len(standard) // count, 1)
    moments = standard.T @ standard + _RIDGE * len(standard) * torch.eye(standard.shape[1])
    reader: Tensor = torch.linalg.solve(moments.double(), (standard.T @ wanted).double()).float()
    strength = (standard @ reader).square().sum(1).median().clamp(min=1e-6)
    return reader.T * math.sqrt((_SELF_ATTENTION + math.log(max(count / 14, 1))) / float(strength))


def measure_stream(model: Model, depth: int) -> ResidualStream:
    """The stream that enters block `depth`. It is cached for each model."""

    def measured() -> dict[str, Tensor]:
        tokens = built_in_tokens(model, depth)
        head_size = tokens.shape[-1] // model.tower.blocks[0].attention.heads
        return asdict(ResidualStream.of(tokens.cpu(), _sensitivity(model, tokens, depth), head_size))

    pictures = [row.sample.sha256 for row in built_in_rows()]
    key = content_key("residual stream", _VERSION, model.keys, model.readout_key, depth, pictures)
    return ResidualStream(**shared_cache().remember(key, measured))


def built_in_tokens(model: Model, depth: int) -> Tensor:
    """(pictures, tokens, width), on the model's device."""
    samples = [row.sample for row in built_in_rows()]
    samples = samples[:: 1 + len(samples) * model.tower.tokens_per_tile(model.weights) // _MOST_TOKENS]
    read = activations(model, samples, depth, overview(model))
    return Tokens.join(list(track(read, "Reading built-in pictures", len(samples)))).values


@torch.enable_grad()
def _sensitivity(model: Model, tokens: Tensor, depth: int) -> Tensor:
    """E[g gᵀ], where g is the gradient in one token of a random projection of the unit embedding."""
    count, width = tokens.shape[1:]
    some = tokens[:: max(1, len(tokens) // math.ceil(_GRADIENTS_PER_CHANNEL * width / count))]
    generator, moments = torch.Generator().manual_seed(0), torch.zeros(width, width)
    for picture in track(some.split(1), "Measuring the residual stream"):
        entering = picture.clone().requires_grad_()
        last = model.advance(Tokens.of(entering), depth, model.readout.depth(model.tower))
        unit = F.normalize(model.readout.read(model.tower, model.weights, last)[0]["embedding"], dim=0)
        projection = torch.randn(len(unit), generator=generator).to(unit)
        rows = torch.autograd.grad(unit @ projection, entering)[0][0].cpu()
        # Large gradients are damped, so that neither a few tokens nor a few pictures dominate.
        rows = rows / rows.norm(dim=1, keepdim=True).sqrt().clamp(min=1e-20)
        moments += rows.T @ rows / rows.square().sum()
    if model.readout.has_one_embedding and model.tower.stem.class_token and depth == model.tower.pool_depth:
        # Before CLIP's last block the class token decides the embedding. A picture gives only one gradient in
        # that token, which is too few, so its whole Jacobian is added.
        pool, weights = model.tower.pool, model.weights
        jacobian = torch.func.jacrev(lambda each: F.normalize(pool.finish(weights, each).embedding, dim=0))
        rows = torch.cat(list(map(jacobian, pool.gather(weights, Tokens.of(some[::4]))))).detach().cpu()
        return _relative(moments) + _CLASS_TOKEN * rows.T @ rows / rows.square().sum(0).mean()
    return moments
