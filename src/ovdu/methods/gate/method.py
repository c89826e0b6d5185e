"""The gate: detect the forget domains, and turn what is detected into noise. No labels, no gradients."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from ovdu.config import MethodSettings
from ovdu.data.catalogue import Sample
from ovdu.data.views import MIRRORED, ORIGINAL, RECOMPRESSED, SHRUNK, View
from ovdu.errors import OvduError
from ovdu.methods.examples import Examples
from ovdu.methods.gate.detector import Detector, fit_detector
from ovdu.methods.gate.zigzags import free_neurons, least_used_neurons, write_gate
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.progress import track, warn
from ovdu.scoring.activations import activations
from ovdu.scoring.metrics import cosines, upper_bound

_VIEWS = (RECOMPRESSED, SHRUNK, MIRRORED)
_FOLDS = 8
_FEWEST_PICTURES = 8
_FEWEST_NEURONS = 16
_NEURON_SHARES = (1 / 4, 3 / 16, 1 / 8, 1 / 16, 1 / 32)
_NARROW_ABOVE = 0.65
"""The mean cosine between retain embeddings above which they are all of one kind."""


class GateSettings(MethodSettings):
    needs_classes: ClassVar[bool] = False

    false_alarm_percent: float = Field(1, gt=0, le=50)
    """The share of retained pictures that the gate may turn into noise."""
    max_miss_percent: float = Field(30, ge=0, lt=100)
    """No checkpoint is written if the detector misses more of the held-out forget pictures."""
    min_cosine: float = Field(0.998, gt=0, lt=1)
    """The gate takes as many neurons as leave retained embeddings this close to the base model's."""
    augment: bool = True
    """Also fit on one recompressed, shrunk or mirrored view of each picture."""


@torch.no_grad()
def gate(model: Model, train: Examples, validation: Examples, settings: GateSettings) -> Edit:
    samples = (*train.samples, *train.keep)
    is_forget = F.pad(train.is_forget, (0, len(train.keep)))
    _require_enough(is_forget)
    generator = torch.Generator().manual_seed(train.seed)

    # Originals first. A picture's views share its fold, or held-out scores would flatter the detector.
    sources = torch.arange(len(samples))
    gathered = _gather(model, samples, ORIGINAL)
    for view in _VIEWS if settings.augment else ():
        chosen = [index for index, sample in enumerate(samples) if _view_of(sample) is view]
        if chosen:
            sources = torch.cat([sources, torch.tensor(chosen)])
            gathered = torch.cat([gathered, _gather(model, [samples[index] for index in chosen], view)])

    features = model.tower.pool.mlp.norm(model.weights, gathered).cpu()
    folds = _folds(train, is_forget, generator)
    detector = fit_detector(features, is_forget[sources], folds[sources], settings.false_alarm_percent / 100)
    figures = _judge(detector, is_forget, settings)

    retained = gathered[: len(samples)][~is_forget]
    _warn_if_narrow(model, retained)
    neurons = _spare_neurons(model, gathered, retained, settings.min_cosine)
    tensors = write_gate(model, gathered, neurons, detector, generator)
    return Edit(tensors, {"detector": figures, "neurons": len(neurons)})


def _require_enough(is_forget: Tensor) -> None:
    forget, retain = int(is_forget.sum()), int((~is_forget).sum())
    if min(forget, retain) < _FEWEST_PICTURES:
        raise OvduError(
            f"Too few pictures: the gate has {forget} to forget and {retain} to retain for training, "
            f"and needs {_FEWEST_PICTURES} of each for any held-out figure. "
            "Add pictures, or raise --shots or --seen-fraction."
        )


def _view_of(sample: Sample) -> View:
    """By the picture's bytes, so that every run and seed asks the cache for the same view."""
    return _VIEWS[int(sample.sha256, 16) % len(_VIEWS)]


def _gather(model: Model, samples: Sequence[Sample], view: View) -> Tensor:
    tokens = track(
        activations(model, samples, model.tower.pool_depth, view),
        f"Reading pictures ({view.name})",
        len(samples),
    )
    return torch.cat([model.tower.pool.gather(model.weights, picture) for picture in tokens])


def _folds(train: Examples, is_forget: Tensor, generator: torch.Generator) -> Tensor:
    """Whole classes are held out, as the detector must work on new ones. Other pictures are dealt evenly."""
    forget_classes = train.labels[train.is_forget].unique() if train.classes else ()
    by_class = len(forget_classes) > 1
    count = min(_FOLDS, len(train.classes)) if by_class else _FOLDS
    shuffled = torch.randperm(len(is_forget), generator=generator)
    folds = torch.empty_like(shuffled)
    folds[shuffled[is_forget[shuffled].argsort(stable=True)]] = torch.arange(len(folds)) % count
    if by_class:
        folds[: len(train)] = train.labels % count
    return folds


def _judge(detector: Detector, is_forget: Tensor, settings: GateSettings) -> dict[str, float]:
    """The cross-validated figures on the pictures as they are. Refuses a detector that would only pretend."""
    fires = detector.held_out_scores[: len(is_forget)] > 0
    retain, false_alarms = int((~is_forget).sum()), int(fires[~is_forget].sum())
    figures = {
        "misses": 100 * float((~fires[is_forget]).float().mean()),
        "false_alarms": 100 * false_alarms / retain,
        "false_alarms_upper_bound": upper_bound(false_alarms, retain),
        "penalty": detector.penalty,
    }
    if figures["misses"] > settings.max_miss_percent:
        raise OvduError(
            f"No detector tells these domains apart: on held-out pictures the best misses "
            f"{figures['misses']:.0f}% of {int(is_forget.sum())} to forget, with "
            f"{figures['false_alarms']:.1f}% false alarms on {retain} to retain. "
            "Nothing was saved. Check the folders, add pictures, or accept more errors by raising "
            "false_alarm_percent or max_miss_percent with --set."
        )
    if upper_bound(0, retain) > settings.false_alarm_percent:
        needed = math.ceil(math.log(0.05) / math.log1p(-settings.false_alarm_percent / 100))
        warn(
            f"{retain} retain pictures cannot vouch for {settings.false_alarm_percent:g}% false alarms: "
            f"that takes {needed}. Add pictures with --keep."
        )
    return figures


def _warn_if_narrow(model: Model, retained: Tensor) -> None:
    unit = F.normalize(model.tower.pool.finish(model.weights, retained).embedding, dim=-1)
    likeness = float((unit.sum(0).square().sum() - len(unit)) / (len(unit) * (len(unit) - 1)))
    if likeness > _NARROW_ABOVE:
        warn(
            f"The retain pictures are much alike (mean cosine {likeness:.2f}), too narrow to say what else "
            "the gate will hit. Add other pictures that must stay with --keep, and check with --general."
        )


def _spare_neurons(model: Model, gathered: Tensor, retained: Tensor, min_cosine: float) -> Tensor:
    pool = model.tower.pool
    width = len(pool.mlp.up.matrix(model.weights))
    before = pool.finish(model.weights, retained).embedding
    for share in _NEURON_SHARES:
        neurons = least_used_neurons(model, gathered, max(_FEWEST_NEURONS, int(share * width)))
        after = pool.finish({**model.weights, **free_neurons(model, gathered, neurons)}, retained).embedding
        if cosines(before, after).median() >= min_cosine:
            return neurons
    warn(
        f"This model cannot spare {len(neurons)} neurons and keep retained embeddings at cosine {min_cosine}."
    )
    return neurons
