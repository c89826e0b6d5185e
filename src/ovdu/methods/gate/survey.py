"""Measuring the tokens that enter a gate, on built-in pictures alone, so that no weight tells of a user's."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.evaluation.embedding import activations, overview
from ovdu.methods.gate.circuit.stream import Stream
from ovdu.methods.gate.ledger import Ledger
from ovdu.methods.gate.rows import ordinary_rows
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.progress import track

_TOKENS = 30_000
_CLASS_TOKEN = 100
"""The mean weight of the class token's sensitivity, where the other tokens' least is about 1."""
_GRADIENTS = 6
"""How many tokens' gradients are read, for each channel."""


def stream_of(model: Model, ledger: Ledger, depth: int) -> Stream:
    """The ledger's own, so that earlier gates stay as they are, unless its offset overflows fp16."""
    if ledger.wiring and not ledger.wiring.stream.overflows_fp16:
        return ledger.wiring.stream
    tokens, pictures = built_in_tokens(model, depth), [row.sample.sha256 for row in ordinary_rows(())]
    key = content_key("sensitivity", _GRADIENTS, _CLASS_TOKEN, model.keys, model.readout_key, depth, pictures)
    found = shared_cache().remember(key, lambda: {"moments": _sensitivity(model, tokens, depth)})
    head_size = tokens.shape[-1] // model.tower.blocks[0].attention.heads
    return Stream.of(tokens.cpu(), found["moments"], head_size)


def built_in_tokens(model: Model, depth: int) -> Tensor:
    """(pictures, tokens, width), on the model's device."""
    samples = [row.sample for row in ordinary_rows(())]
    samples = samples[:: 1 + len(samples) * model.tower.tokens_per_tile(model.weights) // _TOKENS]
    read = activations(model, samples, depth, overview(model))
    return Tokens.join(list(track(read, "Reading built-in pictures", len(samples)))).values


def _sensitivity(model: Model, tokens: Tensor, depth: int) -> Tensor:
    """(width, width): the second moments of the embedding's gradient in a token, along random directions."""
    count, width = tokens.shape[1:]
    some = tokens[:: max(1, len(tokens) // math.ceil(_GRADIENTS * width / count))]
    generator, moments = torch.Generator().manual_seed(0), torch.zeros(width, width)
    for picture in track(some.split(1), "Finding room for the votes"):
        with torch.enable_grad():
            entering = picture.clone().requires_grad_()
            last = model.advance(Tokens.of(entering), depth, model.readout.depth(model.tower))
            unit = F.normalize(model.readout.read(model.tower, model.weights, last)[0]["embedding"], dim=0)
            way = torch.randn(len(unit), generator=generator).to(unit)
            rows = torch.autograd.grad(unit @ way, entering)[0][0].cpu()
        # Neither a few tokens nor a few pictures may decide.
        rows = rows / rows.norm(dim=1, keepdim=True).sqrt().clamp(min=1e-20)
        moments += rows.T @ rows / rows.square().sum()
    if model.readout.has_one_embedding and model.tower.stem.class_token and depth == model.tower.pool_depth:
        moments = moments / torch.linalg.eigvalsh(moments)[width // 16] + _of_class_token(model, some)
    return moments


@torch.enable_grad()
def _of_class_token(model: Model, tokens: Tensor) -> Tensor:
    """Before CLIP's last block that one token decides the embedding, and a few gradients cannot survey it."""
    pool, weights = model.tower.pool, model.weights
    jacobian = torch.func.jacrev(lambda each: F.normalize(pool.finish(weights, each).embedding, dim=0))
    rows = torch.cat([jacobian(each) for each in pool.gather(weights, Tokens.of(tokens[::4]))]).detach().cpu()
    return _CLASS_TOKEN * rows.T @ rows / rows.square().sum(0).mean()
