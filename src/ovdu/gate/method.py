"""The gate: detect the forget domains, and erase what is detected. No labels, and no training."""

import datetime
import itertools
import math
import time
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.examples import Examples
from ovdu.gate.detector import Fit, Rows, fit_detector, scores
from ovdu.gate.evidence import FOLDS, Evidence, encoded, read_features, views_to_fit, whole
from ovdu.gate.refitting import checked, obeying_pins
from ovdu.gate.settings import GateSettings
from ovdu.gate.sites import SITES
from ovdu.models.edit import Edit
from ovdu.models.ledger import Gate, GateRecord
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.names import name_key
from ovdu.progress import note, warn
from ovdu.scoring.activations import activations
from ovdu.scoring.embedding import read_out
from ovdu.scoring.metrics import upper_bound

_FEWEST_PICTURES = 8
_CALIBRATION_PICTURES = 96
"""So many retained pictures measure what the tower can spare. Half as many doubled the drift."""
_NARROW_ABOVE = 0.65
"""The mean cosine between retain embeddings above which they are all of one kind."""


@torch.no_grad()
def gate(model: Model, train: Examples, validation: Examples, settings: GateSettings) -> Edit:
    site, depths = SITES[settings.site], require_room(model, settings)
    samples = (*train.samples, *train.keep, *train.takedown.unsure)
    sides = torch.cat(
        [train.is_forget * 2.0 - 1, -torch.ones(len(train.keep)), torch.zeros(len(train.takedown.unsure))]
    )
    _require_enough(sides)
    started = time.perf_counter()
    null = site.null(model, settings)
    null_seconds = time.perf_counter() - started

    views = list(views_to_fit(model, samples, augment=settings.augment))
    sources = torch.tensor([index for _, chosen in views for index in chosen])
    features = torch.cat(
        [
            read_features(model, settings.site, depths, [samples[i] for i in chosen], view)
            for view, chosen in views
        ]
    )
    generator = torch.Generator().manual_seed(train.seed)
    labels = [
        column[sources]
        for column in (sides, train.takedown.targets_for(samples, sides), _folds(train, sides, generator))
    ]
    candidates = {depth: Rows(features[:, place].clone(), *labels) for place, depth in enumerate(depths)}
    fits = {
        depth: fit_detector(rows, settings.false_alarm_percent / 100) for depth, rows in candidates.items()
    }
    depth = max(fits, key=lambda depth: fits[depth].separation)
    fit, rows = fits[depth], candidates[depth]
    figures = _judge(fit, sides, settings)

    def tokens_of(places: Tensor) -> Tokens:
        chosen = [samples[place] for place in places.tolist()]
        return Tokens.join(list(activations(model, chosen, depth, whole(model), keep=False)))

    plain = scores(fit.detector, rows.features[: len(samples)])
    shuffled = torch.randperm(len(samples), generator=generator)
    retained = tokens_of(shuffled[sides[shuffled] < 0][:_CALIBRATION_PICTURES])
    if _is_narrow(model, retained, depth):
        note(
            "The retain pictures are much alike, too narrow to say what else the gate will hit. "
            "Add other pictures that must stay with --keep, and check with --general."
        )
    ledger, payload = site.make_room(model, depth, retained, rows.features, null, settings)
    evidence = Evidence(
        *rows,
        is_plain=torch.arange(len(sources)) < len(samples),
        is_held_out=torch.zeros(len(sources), dtype=torch.bool),
        pictures=encoded(samples),
        canaries=tokens_of(plain.topk(2).indices).values.cpu(),
    )
    record = GateRecord(
        name=_new_name(model, train.takedown.name or "+".join(train.forget)),
        date=datetime.date.today().isoformat(),
        site=settings.site,
        depth=depth,
        describe=train.takedown.describe,
        unlike=train.takedown.unlike,
        say=settings.words(model) if model.talks else None,
        false_alarm_percent=settings.false_alarm_percent,
        figures=figures,
    )
    payload = {**payload, "seed": torch.tensor(train.seed)}
    new = Gate(record, fit.detector, torch.empty(0), torch.empty(0), payload, evidence._asdict())
    return checked(model, ledger.with_gate(obeying_pins(new, fit, rows, ledger))).noting(
        detector=figures,
        layer=model.tower.layer_name(depth),
        separation={model.tower.layer_name(depth): fit.separation for depth, fit in fits.items()},
        room_for_gates=site.capacity(model),
        null_answer_seconds=null_seconds,
        **({"neurons": len(payload["neurons"])} if "neurons" in payload else {}),
    )


def require_room(model: Model, settings: GateSettings) -> Sequence[int]:
    """The depths that a new gate may read. Refuses what can be refused without a picture."""
    site, held = SITES[settings.site], model.ledger.at(settings.site)
    depths = site.depths(model)
    settings.words(model)
    if len(held) >= site.capacity(model):
        raise OvduError(
            f"'{model.name}' is full: it holds {len(held)} gates at site={settings.site} "
            f"({', '.join(gate.record.name for gate in held)}). Lift some with ovdu amend --remove, and "
            "forget their domains together, in one gate."
        )
    return depths


def _new_name(model: Model, wanted: str) -> str:
    taken = {name_key(gate.name) for gate in model.ledger.records}
    names = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name_key(name) not in taken)


def _require_enough(sides: Tensor) -> None:
    forget, retain = int((sides > 0).sum()), int((sides < 0).sum())
    if min(forget, retain) < _FEWEST_PICTURES:
        raise OvduError(
            f"Too few pictures: the gate has {forget} to forget and {retain} to retain for training, "
            f"and needs {_FEWEST_PICTURES} of each for any held-out figure. "
            "Add pictures or, where there are classes, raise --shots or --seen-fraction."
        )


def _folds(train: Examples, sides: Tensor, generator: torch.Generator) -> Tensor:
    """Whole classes are held out, as the detector must work on new ones. Other pictures are dealt evenly."""
    forget_classes = train.labels[train.is_forget].unique() if train.classes else ()
    by_class = len(forget_classes) > 1
    count = min(FOLDS, len(train.classes)) if by_class else FOLDS
    shuffled = torch.randperm(len(sides), generator=generator)
    folds = torch.empty_like(shuffled)
    folds[shuffled[sides[shuffled].argsort(stable=True)]] = torch.arange(len(folds)) % count
    if by_class:
        folds[: len(train)] = train.labels % count
    return folds


def _judge(fit: Fit, sides: Tensor, settings: GateSettings) -> dict[str, float]:
    """The cross-validated figures on the pictures as they are. Refuses a detector that would only pretend."""
    fires = fit.held_out_scores[: len(sides)] > 0
    forget, retain, false_alarms = int((sides > 0).sum()), int((sides < 0).sum()), int(fires[sides < 0].sum())
    figures = {
        "misses": 100 * int((~fires[sides > 0]).sum()) / forget,
        "false_alarms": 100 * false_alarms / retain,
        "false_alarms_upper_bound": upper_bound(false_alarms, retain),
        "penalty": fit.penalty,
    }
    if figures["misses"] > settings.max_miss_percent:
        raise OvduError(
            f"No detector tells these domains apart: on held-out pictures the best misses "
            f"{figures['misses']:.0f}% of {forget} to forget, with "
            f"{figures['false_alarms']:.1f}% false alarms on {retain} to retain. "
            "Nothing was saved. Check how they were sorted, add pictures, or accept more errors by raising "
            "false_alarm_percent or max_miss_percent with --set."
        )
    if (
        "false_alarm_percent" in settings.model_fields_set
        and upper_bound(0, retain) > settings.false_alarm_percent
    ):
        needed = math.ceil(math.log(0.05) / math.log1p(-settings.false_alarm_percent / 100))
        warn(
            f"{retain} retain pictures cannot vouch for {settings.false_alarm_percent:g}% false alarms: "
            f"that takes {needed}. Add pictures with --keep."
        )
    return figures


def _is_narrow(model: Model, retained: Tokens, depth: int) -> bool:
    """Only a contrastive embedding has a scale of likeness that holds from model to model."""
    if model.talks:
        return False
    some = retained.split(16)[0]
    unit = F.normalize(torch.stack([each["embedding"] for each in read_out(model, some, depth)]), dim=-1)
    return float((unit.sum(0).square().sum() - len(unit)) / (len(unit) * (len(unit) - 1))) > _NARROW_ABOVE
