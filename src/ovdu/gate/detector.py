"""A detector of one domain, which gives each token a vote."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.gate.tally import neighbours, tally


def normalised(tokens: Tensor) -> Tensor:
    """What a layer norm sees, before its gain and bias."""
    return F.layer_norm(tokens.float(), tokens.shape[-1:])


@dataclass(frozen=True)
class Detector:
    """One hidden layer. A vote is the mean of its hinges: about 1 in the domain, and near 0 elsewhere."""

    weight: Tensor
    """(hinges, width), on normalised tokens."""
    bias: Tensor
    locality: Tensor
    """From 0 to 1: how much a vote counts for its neighbours. At 0, it counts for its whole picture alone."""

    def votes(self, tokens: Tensor) -> Tensor:
        """`tokens` are (pictures, tokens, width), and are read a picture at a time."""
        hinges = [F.linear(normalised(picture), self.weight, self.bias) for picture in tokens]
        return torch.stack(hinges).relu().mean(-1)

    def blanks(self, tokens: Tensor) -> Tensor:
        """Roughly: the circuit must read from a token where it lies, which this knows."""
        return tally(self.votes(tokens), self.locality, neighbours(tokens.shape[1])) > 0
