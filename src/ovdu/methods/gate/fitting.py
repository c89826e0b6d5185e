"""Fitting a detector, and with it one for each fold that was not shown that fold."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.methods.gate.detector import Detector
from ovdu.methods.gate.material import Material
from ovdu.methods.gate.rows import FOLDS, Role
from ovdu.methods.gate.tally import PICTURE, REGION, THRESHOLD, for_picture, for_region, neighbours, tally
from ovdu.progress import track

HINGES = 16
MOST_LOST_PERCENT = 25
"""Of the built-in pictures, or of the user's. A detector that loses more is refused."""
_HEIGHTS = torch.eye(2)[[PICTURE, REGION]].repeat_interleave(HINGES // 2, 0) / (HINGES // 2)
"""Each vote is the mean of its own half of the hinges. The circuit scales all by the first, so that is one
whose height is never 0."""
_STEPS = 200
_BATCH = {Role.FORGET: 8, Role.RETAIN: 6, Role.ORDINARY: 6, Role.PASTED: 6}
_RATE, _DECAY = 0.8, 0.01
"""Adam's rate, times the width, and the share of the weights that decays in a step."""
_NOISE, _NOISES = 0.3, 512
"""Noise on the standardised tokens keeps a detector from leaning on directions in which they hardly vary."""
_SHARPNESS = 8
_SILENCE = 1
"""The weight of keeping retained tokens' votes at zero."""

_MISSES_PER_LOSS, _SCENES_PER_LOSS = 3, 10
"""At the default rate of false alarms: how many percent missed weigh as much as one percent lost, and how
many percent of scenes that go with what was pasted into them."""
_INERTIA = 3
"""How much a few held-out pictures must gain before the votes are scaled away from what the fit chose."""
_LOCALITIES = *(percent / 100 for percent in range(90, 35, -5)), 0.0
"""The first that finds regions is taken. The last judges whole pictures."""
_TOUCHED = 0.08
"""The share of the retained rows, and of the built-in ones, in which a region may be blanked."""
_NEAR = 0.48
"""Real photographs vary more than built-in ones, so at most a quarter of those may get a tally this near."""
_FOUND, _SPILT = 0.4, 0.5
"""Regions count as found where so much of them is blanked, and no more of their scenes."""


class Fit(NamedTuple):
    detector: Detector
    held_out: Tensor
    """(rows, tokens): which are blanked by the detector that was not shown their row."""


def fit_detector(
    material: Material,
    around: Tensor,
    false_alarm_rate: float,
    seed: int,
    shares: Tensor | None = None,
    *,
    regions: bool = True,
) -> Fit:
    """`around` is each row's, as for `tally`. `shares` are how often each is drawn, within its role.

    Without `regions`, the detector judges whole pictures.
    """
    shares = torch.ones(len(material.roles)) if shares is None else shares
    weights, biases = _descend(material, around, shares, torch.Generator().manual_seed(seed))
    votes = torch.empty(*material.covered.shape, 2)
    for fold in material.folds.unique():
        own = material.folds == fold
        votes[own] = Detector(weights[fold], biases[fold], _HEIGHTS).votes(material.tokens[own])
    roles, whole, near = material.roles.where(shares > 0, -1), for_picture(votes), for_region(votes, around)
    # A tile of a picture to forget may show nothing of it. Any row to retain can be lost.
    counted = roles.where(material.is_whole | (roles != Role.FORGET), -1)
    for locality in _LOCALITIES if regions else _LOCALITIES[-1:]:
        scale = _scale(whole, locality * near, counted, false_alarm_rate)
        sums = scale * whole[:, None] + locality * near
        if _finds_regions_alone(sums, roles, material.covered):
            break
    heights = _HEIGHTS * torch.tensor([locality, scale])
    return Fit(Detector(weights[-1], biases[-1], heights), sums > THRESHOLD)


@torch.enable_grad()
def _descend(
    material: Material, around: Tensor, shares: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The weights and biases of each fold's detector and, last, of the one that is shown everything."""
    tokens, roles, covered = material.tokens, material.roles, material.covered
    width, sample = tokens.shape[-1], tokens[:, :: max(1, tokens.shape[1] // 16)].float()
    is_shown = material.folds != torch.arange(FOLDS + 1)[:, None]
    # Each has its own centre. One that held-out pictures had moved would make their votes far too high.
    centres = torch.stack([sample[own].mean((0, 1)) for own in is_shown]).repeat_interleave(HINGES, 0)
    spread = sample.std((0, 1)).clamp(min=1e-3)
    chances = {role: own for role in Role if (own := shares * (roles == role)).any()}

    start = torch.randn(HINGES, width, generator=generator) / (7 * width**0.5)
    weight = start.repeat(FOLDS + 1, 1).requires_grad_()
    bias = torch.full((len(weight),), 0.3, requires_grad=True)
    noises, rate = _NOISE * torch.randn(_NOISES, width, generator=generator), _RATE / width
    groups = [
        {"params": [weight], "weight_decay": _DECAY / (10 * rate)},
        {"params": [bias], "weight_decay": 0},
    ]
    optimiser = torch.optim.AdamW(groups, rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 2 * (1 - step / _STEPS)))
    for _ in track(range(_STEPS), "Fitting the detector"):
        rows = torch.cat(
            [own.multinomial(_BATCH[role], True, generator=generator) for role, own in chances.items()]
        )
        scaled = weight / spread
        hinges = F.linear(tokens[rows].float(), scaled, bias - (scaled * centres).sum(1))
        noise = F.embedding(torch.randint(_NOISES, hinges.shape[:2], generator=generator), noises @ weight.T)
        votes = ((hinges + noise).relu().unflatten(-1, (-1, HINGES)) @ _HEIGHTS).movedim(2, 0)
        optimiser.zero_grad()
        (_losses(votes, around[rows], roles[rows], covered[rows]) * is_shown[:, rows]).sum().backward()
        optimiser.step()
        schedule.step()
    scaled = weight.detach() / spread
    biases = bias.detach() - (scaled * centres).sum(1)
    return scaled.view(FOLDS + 1, HINGES, width), biases.view(FOLDS + 1, HINGES)


def _losses(votes: Tensor, around: Tensor, roles: Tensor, covered: Tensor) -> Tensor:
    """Of each detector on each row, from `votes`, (detectors, rows, tokens, 2). Logistic in the tally."""
    logits = _SHARPNESS * tally(votes, around)
    # All of a picture to forget must go, even where no token votes.
    forget = F.softplus(-_SHARPNESS * (for_picture(votes) - THRESHOLD)) / _BATCH[Role.FORGET]
    # No token of a retained picture may, so its highest count.
    retain = F.softplus(logits.logsumexp(-1) - 3) + _SILENCE * votes.sum(-1).mean(-1)
    inside, outside = covered > 0.3, covered @ neighbours(covered.shape[1]).T < 0.05
    count = covered.shape[1]
    # To blank a class token is to blank the picture, so it weighs as much as the scene's other tokens.
    outside = outside * torch.where(torch.arange(count) < count - math.isqrt(count) ** 2, count / 2, 1)
    pasted = sum(
        (F.softplus(sign * logits) * among).sum(-1) / among.sum(-1).clamp(min=1)
        for sign, among in ((-1, inside), (1, outside))
    )
    others = torch.where(
        roles == Role.PASTED, pasted / _BATCH[Role.PASTED], retain / (2 * _BATCH[Role.RETAIN])
    )
    return torch.where(roles == Role.FORGET, forget, others)


def _scale(whole: Tensor, near: Tensor, roles: Tensor, false_alarm_rate: float) -> float:
    """Of the picture votes: the one with the fewest held-out errors. A tally is `whole` plus `near`."""
    scales = torch.logspace(-1, 1, 41, 2)

    def blank_share(of_token: Tensor | float, *among: Role) -> Tensor:
        blank = torch.sigmoid(5 * _SHARPNESS * (scales.outer(whole) + of_token - THRESHOLD))
        return blank[:, torch.isin(roles, torch.tensor(among))].mean(1).nan_to_num()

    typical = near.median(1).values
    # A picture to forget that is blanked in part counts as half an error.
    missed = 1 - (blank_share(near.amin(1), Role.FORGET) + blank_share(typical, Role.FORGET)) / 2
    lost, spoilt = blank_share(typical, Role.RETAIN, Role.ORDINARY), blank_share(0, Role.PASTED)
    errors = 100 * (missed / _MISSES_PER_LOSS + spoilt / _SCENES_PER_LOSS) + lost / false_alarm_rate
    return float(scales[(errors + _INERTIA * scales.log().square()).argmin()])


def _finds_regions_alone(sums: Tensor, roles: Tensor, covered: Tensor) -> bool:
    """Whether pasted pictures are blanked without their scenes, and few retained ones have a region.

    `sums` are tallies before their threshold.
    """
    blank, is_near = sums > THRESHOLD, sums[roles == Role.ORDINARY].amax(1) > _NEAR
    has_region = blank.any(1) & ~blank.all(1)
    sides = (has_region[roles == role] for role in (Role.RETAIN, Role.ORDINARY))
    is_spared = (
        all(each.sum() <= _TOUCHED * len(each) for each in sides) and is_near.sum() <= len(is_near) / 4
    )
    pasted, inside = blank[roles == Role.PASTED].float(), covered[roles == Role.PASTED]
    is_found = pasted[inside > 0.5].mean() >= _FOUND and pasted[inside == 0].mean() <= _SPILT
    return bool(is_found and is_spared)
