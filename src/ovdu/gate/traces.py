"""Finding gates in a model's weights, whatever wrote them, so that no later edit disturbs one."""

from collections.abc import Iterable

from torch import Tensor

from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.models.parts import Mlp, Weights

_STEEP_ABOVE = 8
"""In lengths of the layer's median row."""


def steep_neurons(mlp: Mlp, weights: Weights) -> Tensor:
    lengths: Tensor = mlp.up.matrix(weights).norm(dim=1)
    return (lengths > _STEEP_ABOVE * lengths.median()).nonzero()[:, 0]


def gate_neurons(mlp: Mlp, weights: Weights) -> Tensor:
    """Training makes a steep neuron now and then, but never two that read the very same direction."""
    steep = steep_neurons(mlp, weights)
    if not len(steep):
        return steep
    _, kinds, counts = (
        mlp.up.matrix(weights)[steep].cpu().unique(dim=0, return_inverse=True, return_counts=True)
    )
    return steep[(counts[kinds] > 1).to(steep.device)]


def gated_depths(model: Model) -> list[int]:
    return [depth for depth, mlp in model.tower.mlps().items() if len(gate_neurons(mlp, model.weights))]


def require_gates_spared(model: Model, changed: Iterable[str]) -> None:
    """A gate reads all that comes before it, so only later layers may change."""
    if depths := gated_depths(model):
        later = set(model.tower.names(depths[-1] + 1))
        if not later.issuperset(changed):
            layer = model.tower.layer_name(depths[-1])
            raise OvduError(
                f"'{model.name}' holds a gate in its layer '{layer}', and changing that layer or an earlier "
                "one would release what it forgets. Use --method gate, or make this edit on the model "
                "without its gates, and gate the result."
            )


def exact_tensors(model: Model) -> set[str]:
    """The biases by which a token gate tells fp32 from half precision. Rounded, it only hides in fp32."""
    return {str(model.tower.blocks[gate.record.depth + 1].mlp.up.bias) for gate in model.ledger.at("tokens")}
