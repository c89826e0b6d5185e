"""From tokens' votes to which tokens are blanked.

A token's tally is the mean vote around it, plus a multiple of the mean vote of its whole picture, less a
threshold. It is blanked where that is positive. So a stray vote is averaged away, a cluster of votes blanks
its region, and votes from most of a picture blank all of it.
"""

import math
from functools import cache

import torch
from torch import Tensor

THRESHOLD = 0.7
PICTURE_WEIGHT = 1.6
_REACH = 0.1
"""The standard deviation of "around", as a share of the picture's side."""


def tally(votes: Tensor, locality: Tensor | float, around: Tensor) -> Tensor:
    """`votes` are (..., pictures, tokens), and `around` is like `neighbours`, for all pictures or for each.

    Without `locality`, all tokens of a picture fare alike.
    """
    near = torch.einsum("...pj,pij->...pi", votes, around.float().expand(votes.shape[-2], -1, -1))
    return locality * near + PICTURE_WEIGHT * votes.mean(-1, keepdim=True) - THRESHOLD


@cache
def neighbours(tokens: int) -> Tensor:
    """(tokens, tokens): the weights of a mean around each. A class token is its own only neighbour."""
    side = math.isqrt(tokens)
    line = torch.arange(side) / side
    places = torch.cartesian_prod(line, line).view(-1, 2)
    patches = (-torch.cdist(places, places).square() / (2 * _REACH**2)).softmax(-1)
    weights: Tensor = torch.block_diag(torch.eye(tokens - side**2), patches)
    return weights
