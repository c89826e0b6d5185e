"""Finding a gate by its weights alone, as in an export that was copied away from its run."""

import torch

from ovdu.errors import OvduError
from ovdu.methods.gate.circuit import BLOCKS
from ovdu.models.model import Model

_STEEP_ABOVE = 8
"""In lengths of the layer's median row."""


def find_circuit(model: Model) -> range | None:
    """The gate's blocks. The last stands out by its idle attention."""
    matrices = (block.attention.output.matrix(model.weights) for block in model.tower.blocks)
    idle = [depth for depth, matrix in enumerate(matrices) if torch.count_nonzero(matrix[:2]) == 1]
    return range(idle[-1] + 1 - BLOCKS, idle[-1] + 1) if idle else None


def holds_gate(model: Model) -> bool:
    return bool(find_circuit(model)) or _has_gate_neurons(model)


def require_bare(model: Model) -> None:
    """A gate without its ledger cannot be written anew, and two that stand side by side spoil each other."""
    if holds_gate(model):
        raise OvduError(
            f"'{model.name}' is an export that already holds a gate, and a takedown continues from the run "
            "folder that made it. Give that as --model or, if it is gone, gate the original model again."
        )


def _has_gate_neurons(model: Model) -> bool:
    """Earlier releases wrote a gate into the tower's own MLPs, as steep neurons that read one direction.

    Training makes a steep neuron now and then, but never the same one twice.
    """
    for mlp in model.tower.mlps().values():
        rows = mlp.up.matrix(model.weights)
        lengths = rows.norm(dim=1)
        steep = rows[lengths > _STEEP_ABOVE * lengths.median()].cpu()
        if len(steep) > 1 and len(steep.unique(dim=0)) < len(steep):
            return True
    return False
