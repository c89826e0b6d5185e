"""A method in one file. It pushes each forget picture's own class below the others, up to a margin.

ovdu unlearn DATA --forget NAME --out RUN --method examples/own_method.py:demote --set margin=2
"""

from typing import ClassVar

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from ovdu.methods import Edit, Examples, Model, Outputs, TrainSettings, fine_tune


class DemoteSettings(TrainSettings):
    """Each field is a key of --set, of a --config file and of a sweep's plan."""

    grid: ClassVar = {"margin": (0, 1, 4)}  # what --select searches

    margin: float = Field(1, ge=0)


def demote(model: Model, train: Examples, validation: Examples, settings: DemoteSettings) -> Edit:
    def loss(outputs: Outputs) -> dict[str, Tensor]:
        lead = outputs.logits.gather(1, outputs.labels[:, None])[:, 0] - outputs.logits.mean(1)
        retain = F.cross_entropy(outputs.logits, outputs.labels, reduction="none")
        forget = F.relu(lead + settings.margin)
        return {"total": forget.where(outputs.is_forget, retain).mean()}

    return fine_tune(model, train, settings, loss)
