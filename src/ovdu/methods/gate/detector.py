"""A detector of one domain, which gives each token two votes: for its region, and for its whole picture."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.methods.gate.tally import REGION, neighbours, tally


def normalised(tokens: Tensor) -> Tensor:
    """What a layer norm sees, before its gain and bias."""
    return F.layer_norm(tokens.float(), tokens.shape[-1:])


@dataclass(frozen=True)
class Detector:
    """One hidden layer: a normalised token x votes relu(weight·x + bias) · heights."""

    weight: Tensor
    """(hinges, width)."""
    bias: Tensor
    heights: Tensor
    """(hinges, 2): what each adds to the `REGION` vote and to the `PICTURE` vote."""

    def __getitem__(self, chosen: list[bool]) -> "Detector":
        return Detector(self.weight[chosen], self.bias[chosen], self.heights[chosen])

    @property
    def locality(self) -> float:
        """How much a vote counts for its region. At 0, the detector judges whole pictures alone."""
        return float(self.heights[:, REGION].sum())

    def votes(self, tokens: Tensor) -> Tensor:
        """(pictures, tokens, 2), from `tokens`, (pictures, tokens, width), a picture at a time."""
        hinges = [F.linear(normalised(picture), self.weight, self.bias) for picture in tokens]
        return torch.stack(hinges).relu() @ self.heights

    def logits(self, tokens: Tensor) -> Tensor:
        """(pictures,): the highest tally of each."""
        return tally(self.votes(tokens), neighbours(tokens.shape[1])).amax(1)

    def blanks(self, tokens: Tensor) -> Tensor:
        """Roughly: the circuit must read from a token where it lies, which this knows."""
        return tally(self.votes(tokens), neighbours(tokens.shape[1])) > 0
