"""The classifier of a gate that finds regions, and the rule that turns any gate's scores into blank tokens.

One hidden layer of ReLU units gives each normalised token a region score r and a picture score p. Both are
near 0 outside the domain. Token i is blanked where its logit is positive:

    logit_i = Σ_j A_ij r_j + PICTURE_WEIGHT · mean_j p_j − THRESHOLD

A is an average over the token's neighbours. So a stray score is averaged away, a cluster of region scores
blanks its region, and picture scores on most tokens blank them all. With one score for both purposes, a
large region would blank the scene around it.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.methods.gate.token_data import FOLDS, Role, TokenData, normalised
from ovdu.progress import track

REGION, PICTURE = 0, 1  # the indices of a token's two scores
THRESHOLD, PICTURE_WEIGHT = 0.7, 1.6  # they set the scores' units, so stored classifiers depend on them
_REACH = 0.1  # the standard deviation of the neighbourhood, as a share of the picture's side

# `benchmarks/gate_ablation.py` measures what the following are worth.
RELU_UNITS = 16  # with 4, less of each region is found
STEPS = 200  # with 100, less of each region is found
_BATCH = 6  # rows of each role in a step
_LEARNING_RATE = 0.8  # divided by the width, since Adam moves every weight by about as much
_SHARPNESS = 8  # the loss's inverse temperature, so that scores from 0 to 1 span the logistic curve
_RETAIN_SLACK = 3  # offsets the soft maximum over tokens. Without it, more of a region's scene is blanked
_INSIDE_ABOVE, _OUTSIDE_BELOW = 0.3, 0.05  # without this free border, less of each region is found

_MISSES_PER_LOSS = 3  # at the default setting, 1% of false positives costs as much as 3% of false negatives
_SCALE_PRIOR = 3  # pulls the scale to 1. Where many scales make no error, the lowest would win and miss more
_REGION_WEIGHTS = tuple(percent / 100 for percent in range(90, 35, -5))  # the highest that is safe is taken
_MOST_TOUCHED = 0.08  # the share of retained rows, and of built-in ones, in which a region may be blanked
_LEAST_FOUND, _MOST_SPILLED = 0.4, 0.5  # of inserts and of scenes. Beyond these, it does not claim regions


@cache
def neighbours(tokens: int) -> Tensor:
    """A, (tokens, tokens): Gaussian weights on the grid of patches. A class token is its only neighbour."""
    side = math.isqrt(tokens)
    line = torch.arange(side) / side
    positions = torch.cartesian_prod(line, line).view(-1, 2)
    patches = (-torch.cdist(positions, positions).square() / (2 * _REACH**2)).softmax(-1)
    weights: Tensor = torch.block_diag(torch.eye(tokens - side**2), patches)
    return weights


def token_logits(scores: Tensor, attention: Tensor) -> Tensor:
    """`scores` are (..., pictures, tokens, 2). `attention` is A: one matrix, or one for each picture."""
    return _region_term(scores, attention) + picture_term(scores)[..., None] - THRESHOLD


def _region_term(scores: Tensor, attention: Tensor) -> Tensor:
    attention = attention.float().expand(scores.shape[-3], -1, -1)
    return torch.einsum("...pj,pij->...pi", scores[..., REGION], attention)


def picture_term(scores: Tensor) -> Tensor:
    """One number a picture. Where it exceeds the threshold, all of the picture is blanked."""
    return PICTURE_WEIGHT * scores[..., PICTURE].mean(-1)


@dataclass(frozen=True)
class TokenClassifier:
    """The scores of a normalised token x are relu(weight · x + bias) · output_weights."""

    weight: Tensor  # (units, width)
    bias: Tensor
    output_weights: Tensor  # (units, 2)

    def __getitem__(self, units: list[bool]) -> "TokenClassifier":
        return TokenClassifier(self.weight[units], self.bias[units], self.output_weights[units])

    @property
    def region_weight(self) -> float:
        """At 0, the classifier judges only whole pictures."""
        return float(self.output_weights[:, REGION].sum())

    def scores(self, tokens: Tensor) -> Tensor:
        """(pictures, tokens, 2), from (pictures, tokens, width). Going picture by picture saves memory."""
        hidden = [F.linear(normalised(picture), self.weight, self.bias) for picture in tokens]
        return torch.stack(hidden).relu() @ self.output_weights

    def logits(self, tokens: Tensor) -> Tensor:
        """(pictures,): the highest logit of any token."""
        return token_logits(self.scores(tokens), neighbours(tokens.shape[1])).amax(1)

    def blanks(self, tokens: Tensor) -> Tensor:
        """(pictures, tokens). The circuit differs a little, since it must estimate each token's position."""
        return token_logits(self.scores(tokens), neighbours(tokens.shape[1])) > 0


class Fit(NamedTuple):
    classifier: TokenClassifier
    held_out: Tensor
    """(rows, tokens): which tokens are blanked by the classifier that was fitted without the row's fold."""


def fit_token_classifier(
    data: TokenData,
    attention: Tensor,
    false_alarm_percent: float,
    seed: int,
    row_weights: Tensor | None = None,
    *,
    regions: bool = True,
) -> Fit:
    """Train the units, and then choose the weights of the two scores from cross-validated logits.

    `attention` is each row's A. `row_weights` say how often each row is drawn, within its role. Without
    `regions`, or where no region weight works, the classifier judges only whole pictures.
    """
    row_weights = torch.ones(len(data.roles)) if row_weights is None else row_weights
    *of_folds, final = _train(data, attention, row_weights, torch.Generator().manual_seed(seed))
    scores = torch.empty(*data.covered.shape, 2)
    for fold in data.folds.unique():
        scores[data.folds == fold] = of_folds[fold].scores(data.tokens[data.folds == fold])
    roles = data.roles.where(row_weights > 0, -1)
    picture, region = picture_term(scores), _region_term(scores, attention)
    # A tile of a picture to forget may show nothing of the domain, so it cannot count as a miss.
    counted = roles.where(data.is_whole | (roles != Role.FORGET), -1)
    for region_weight in (*_REGION_WEIGHTS, 0.0) if regions else (0.0,):
        scale = _picture_scale(picture, region_weight * region, counted, false_alarm_percent)
        logits = scale * picture[:, None] + region_weight * region - THRESHOLD
        if _finds_regions(logits, roles, data.covered):
            break
    output_weights = final.output_weights * torch.tensor([region_weight, scale])
    return Fit(TokenClassifier(final.weight, final.bias, output_weights), logits > 0)


@torch.enable_grad()
def _train(
    data: TokenData, attention: Tensor, row_weights: Tensor, generator: torch.Generator
) -> list[TokenClassifier]:
    """A classifier without each fold, and last one of all rows. They share batches, and train as one layer.

    The output weights are fixed: each score is the mean of half of the units.
    """
    width, half = data.tokens.shape[-1], RELU_UNITS // 2
    output_weights = torch.eye(2)[[PICTURE, REGION]].repeat_interleave(half, 0) / half
    is_shown = data.folds != torch.arange(FOLDS + 1)[:, None]
    sample = data.tokens[:, :: max(1, data.tokens.shape[1] // 16)].float()
    # Each classifier centres the tokens on its own rows. A shared mean would leak the held-out ones.
    means = torch.stack([sample[rows].mean((0, 1)) for rows in is_shown]).repeat_interleave(RELU_UNITS, 0)
    std = sample.std((0, 1)).clamp(min=1e-3)
    chances = [each for role in Role if (each := row_weights * (data.roles == role)).any()]

    start = torch.randn(RELU_UNITS, width, generator=generator) / (7 * width**0.5)
    weight = start.repeat(FOLDS + 1, 1).requires_grad_()
    # With a positive bias every unit would start by firing on all tokens, and more pictures would be lost.
    bias = torch.zeros(len(weight), requires_grad=True)
    optimiser = torch.optim.Adam([weight, bias], _LEARNING_RATE / width)

    def unstandardised() -> tuple[Tensor, Tensor]:
        """The layer that computes weight · (x − mean) / std + bias from x."""
        return weight / std, bias - (weight / std * means).sum(1)

    for _ in track(range(STEPS), "Fitting the token classifier"):
        rows = torch.cat([each.multinomial(_BATCH, True, generator=generator) for each in chances])
        hidden = F.linear(data.tokens[rows].float(), *unstandardised()).relu()
        scores = (hidden.unflatten(-1, (-1, RELU_UNITS)) @ output_weights).movedim(2, 0)
        optimiser.zero_grad()
        losses = _losses(scores, attention[rows], data.roles[rows], data.covered[rows])
        (losses * is_shown[:, rows]).sum().backward()
        optimiser.step()
    weights, biases = (each.detach().split(RELU_UNITS) for each in unstandardised())
    return [TokenClassifier(*layer, output_weights) for layer in zip(weights, biases, strict=True)]


def _losses(scores: Tensor, attention: Tensor, roles: Tensor, covered: Tensor) -> Tensor:
    """(classifiers, rows): a logistic loss for each role, from `scores`, (classifiers, rows, tokens, 2)."""
    logits = _SHARPNESS * token_logits(scores, attention)
    # A picture to forget must be blanked by its picture scores alone, so that its empty parts go too.
    forget = F.softplus(-_SHARPNESS * (picture_term(scores) - THRESHOLD))
    # No token of a retained picture may be blanked, so its loss is on a soft maximum of the logits.
    retain = F.softplus(logits.logsumexp(-1) - _RETAIN_SLACK)
    # A pasted picture must be blanked, and its scene not. The tokens on the border between them are free.
    count = covered.shape[1]
    inside = covered > _INSIDE_ABOVE
    outside = (covered @ neighbours(count).T < _OUTSIDE_BELOW) * _scene_weights(count)
    pasted = _mean(F.softplus(-logits), inside) + _mean(F.softplus(logits), outside)
    # Retained and built-in rows are two batches of one side, so each counts half.
    return torch.where(roles == Role.FORGET, forget, torch.where(roles == Role.PASTED, pasted, retain / 2))


def _scene_weights(count: int) -> Tensor:
    """Blanking a class token blanks the whole embedding, so it weighs as much as the rest of the scene."""
    return torch.where(torch.arange(count) < count - math.isqrt(count) ** 2, count / 2, 1)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum(-1) / weights.sum(-1).clamp(min=1)


def _picture_scale(picture: Tensor, region: Tensor, roles: Tensor, false_alarm_percent: float) -> float:
    """The factor on the picture term, from ½ to 2, at which the held-out errors cost least."""
    scales = torch.logspace(-1, 1, 41, 2)

    def blanked(region_term: Tensor, *among: Role) -> Tensor:
        """For each scale, the percentage of those rows with a positive logit, smoothed."""
        blank = torch.sigmoid(5 * _SHARPNESS * (scales.outer(picture) + region_term - THRESHOLD))
        return 100 * blank[:, torch.isin(roles, torch.tensor(among))].mean(1).nan_to_num()

    typical = region.median(1).values
    # A picture to forget that is blanked only in part counts as half a miss.
    missed = 100 - (blanked(region.amin(1), Role.FORGET) + blanked(typical, Role.FORGET)) / 2
    cost = missed / _MISSES_PER_LOSS + blanked(typical, Role.RETAIN, Role.BUILT_IN) / false_alarm_percent
    return float(scales[(cost + _SCALE_PRIOR * scales.log().square()).argmin()])


def _finds_regions(logits: Tensor, roles: Tensor, covered: Tensor) -> bool:
    """Whether pasted pictures are blanked without their scenes, and few retained pictures get a region."""
    blank = logits > 0
    has_region = blank.any(1) & ~blank.all(1)
    sides = (has_region[roles == role] for role in (Role.RETAIN, Role.BUILT_IN))
    is_spared = all(each.sum() <= _MOST_TOUCHED * len(each) for each in sides)
    pasted, inside = blank[roles == Role.PASTED].float(), covered[roles == Role.PASTED]
    is_found = pasted[inside > 0.5].mean() >= _LEAST_FOUND and pasted[inside == 0].mean() <= _MOST_SPILLED
    return bool(is_found and is_spared)
