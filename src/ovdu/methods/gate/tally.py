"""From tokens' votes to which tokens are blanked.

A token's tally is the mean region vote around it, plus a multiple of its picture's mean picture vote, less a
threshold. It is blanked where that is positive. So a stray vote is averaged away, a cluster of region votes
blanks its region, and picture votes from most tokens blank them all. With one vote for both, a large region
would take its scene with it.
"""

import math
from functools import cache

import torch
from torch import Tensor

REGION, PICTURE = 0, 1
"""The places of a token's two votes."""
THRESHOLD = 0.7
PICTURE_WEIGHT = 1.6
_REACH = 0.1
"""The standard deviation of "around", as a share of the picture's side."""


def tally(votes: Tensor, around: Tensor) -> Tensor:
    """`votes` are (..., pictures, tokens, 2). `around` is like `neighbours`, for all pictures or for each."""
    return for_region(votes, around) + for_picture(votes)[..., None] - THRESHOLD


def for_region(votes: Tensor, around: Tensor) -> Tensor:
    """Of each token."""
    return torch.einsum(
        "...pj,pij->...pi", votes[..., REGION], around.float().expand(votes.shape[-3], -1, -1)
    )


def for_picture(votes: Tensor) -> Tensor:
    """Of each picture. Over the threshold, all of it is blanked."""
    return PICTURE_WEIGHT * votes[..., PICTURE].mean(-1)


@cache
def neighbours(tokens: int) -> Tensor:
    """(tokens, tokens): the weights of a mean around each. A class token is its own only neighbour."""
    side = math.isqrt(tokens)
    line = torch.arange(side) / side
    places = torch.cartesian_prod(line, line).view(-1, 2)
    patches = (-torch.cdist(places, places).square() / (2 * _REACH**2)).softmax(-1)
    weights: Tensor = torch.block_diag(torch.eye(tokens - side**2), patches)
    return weights
