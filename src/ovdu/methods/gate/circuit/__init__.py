"""The gate as weights: three blocks of the tower's own kind. `docs/gate.md` has the equations.

1. `score`: attention pools the picture into logits, and an MLP writes each token's votes into the stream.
2. `decide`: two heads average the votes. An MLP takes them out again, and adds a large constant, the blank
   token, where the tally is positive.
3. `erase`: an MLP subtracts what those tokens held beside that constant.
"""

from collections.abc import Sequence

from torch import Tensor

from ovdu.errors import OvduError
from ovdu.methods.gate.circuit import decide, erase, score
from ovdu.methods.gate.circuit.stream import Stream
from ovdu.methods.gate.detector import Detector
from ovdu.methods.gate.pooled import PooledClassifier
from ovdu.models.model import Model
from ovdu.models.parts import Weights
from ovdu.models.tower import Block

BLOCKS = 3


def require_capacity(model: Model, voters: int, pooled: int = 0) -> None:
    """The new blocks have the size of the tower's own. The votes take `voters` neurons, and there are
    `pooled` classifiers."""
    block, width = model.tower.blocks[0], model.tower.width(model.weights)
    neurons = len(block.mlp.up.matrix(model.weights))
    if block.attention.heads < 2 or width < 8:
        raise OvduError(
            f"The tower of '{model.name}' is too narrow for a gate, which takes 2 heads and 8 channels. "
            "Use a larger model."
        )
    if pooled > (head_size := width // block.attention.heads):
        raise OvduError(
            f"'{model.name}' holds {head_size} gates at most. Lift some, and forget their domains as one."
        )
    if voters > (neurons := neurons - 6 - 4 * pooled):  # `score` takes those for itself
        raise OvduError(
            f"'{model.name}' is full: its classifiers and pins would take {voters} of {neurons} neurons. "
            "Give so many pins as the data of a new run."
        )


def with_circuit(
    model: Model,
    depth: int,
    stream: Stream,
    pooled: Sequence[PooledClassifier],
    voters: Sequence[Detector],
    blank: Tensor,
) -> Model:
    """`model` with the three blocks before its block `depth`."""
    require_capacity(model, sum(len(each.bias) for each in voters), len(pooled))
    stream = stream.for_pooled(len(pooled)) if pooled else stream
    grown = model.with_new_blocks(range(depth, depth + BLOCKS))
    first, second, third = blocks = grown.tower.blocks[depth : depth + BLOCKS]
    tensors = {name: grown.weights[name].cpu().clone() for block in blocks for name in block.names}
    score.write(tensors, first, stream, pooled, voters)
    decide.write(tensors, second, stream, blank, pooled=bool(pooled))
    erase.write(tensors, third, stream, blank)
    _keep_idle(tensors, third)
    if not pooled:
        _keep_idle(tensors, first)
    # In the checkpoint's precision, so that what is measured is what ships.
    return grown.with_weights({name: each.to(model.library.dtype).float() for name, each in tensors.items()})


def _keep_idle(tensors: Weights, block: Block) -> None:
    """Its attention adds nothing. But no tensor stays all zeros, since quantisers divide by the largest."""
    attention = block.attention
    tensors[block.norm.weight].fill_(1)
    for layer in (attention.query, attention.key, attention.value):
        layer.matrix(tensors)[0, 0] = 1
    attention.output.matrix(tensors)[0, 1] = 1
