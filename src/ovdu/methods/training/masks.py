"""From Fisher information to the weights that may change (equations 3 and 4, appendix A.2)."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ovdu.models.model import Model
from ovdu.models.parts import Weights

EPSILON = 1e-20


def sensitivity_ratio(forget: Weights, retain: Weights, epsilon: float = EPSILON) -> dict[str, Tensor]:
    """Equation 3: 1 where only the forget domain needs a weight, −1 where only the retained ones do."""
    return {name: (forget[name] - retain[name]) / (forget[name] + retain[name] + epsilon) for name in forget}


def threshold_mask(ratio: Weights, tau: float) -> dict[str, Tensor]:
    """Equation 4."""
    return {name: values > tau for name, values in ratio.items()}


def mask_size(mask: Weights) -> int:
    return sum(int(allowed.count_nonzero()) for allowed in mask.values())


def top_mask(scores: Weights, count: int) -> dict[str, Tensor]:
    """The `count` highest scores over all tensors."""
    flat = torch.cat([values.flatten() for values in scores.values()])
    chosen = torch.zeros_like(flat, dtype=torch.bool)
    chosen[flat.topk(count, sorted=False).indices] = True
    parts = chosen.split([values.numel() for values in scores.values()])
    return {name: part.view_as(values) for (name, values), part in zip(scores.items(), parts, strict=True)}


def share_mask(ratio: Weights, density: float) -> dict[str, Tensor]:
    """Equation 4, with the threshold at which this share of the weights passes."""
    return top_mask(ratio, max(1, round(density * sum(values.numel() for values in ratio.values()))))


def rank_matched_mask(
    by_domain: Mapping[str, Weights], mixed: Weights, retain: Weights, thresholds: Mapping[str, float]
) -> dict[str, Tensor]:
    """Appendix A.2: as many weights as each domain's own mask has on average, ranked on the mixed set."""
    sizes = [
        mask_size(threshold_mask(sensitivity_ratio(fisher, retain), thresholds[domain]))
        for domain, fisher in by_domain.items()
    ]
    return top_mask(sensitivity_ratio(mixed, retain), round(fmean(sizes)))


def describe_mask(model: Model, mask: Weights) -> dict[str, Any]:
    """The percentage of trainable weights in the mask: overall, and in each layer that trains."""

    def density(names: Sequence[str]) -> float:
        part = {name: mask[name] for name in names}
        return 100 * mask_size(part) / sum(allowed.numel() for allowed in part.values())

    tower = model.tower
    layers = {tower.layer_name(depth): layer.names for depth, layer in tower.layers().items()}
    by_layer = {layer: density(names) for layer, names in layers.items() if names[0] in mask}
    return {"mask_density": density(list(mask)), "mask_density_by_layer": by_layer}
