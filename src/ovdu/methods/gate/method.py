"""The gate as a method: fit a classifier of the forget domains, and add it to the model's ledger."""

import datetime
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from ovdu.config import DEFAULT_SAY
from ovdu.data.catalogue import Sample
from ovdu.domain.classifier import Classifier, Domain
from ovdu.domain.defining import domain_of
from ovdu.errors import OvduError
from ovdu.evaluation.metrics import upper_bound
from ovdu.evaluation.outcomes import Mistake, Outcomes, mistakes_in
from ovdu.examples import Examples
from ovdu.methods.gate.amending import pinned_where_wrong
from ovdu.methods.gate.circuit import require_capacity
from ovdu.methods.gate.detector import Detector
from ovdu.methods.gate.fitting import HINGES, MOST_LOST_PERCENT, fit_detector
from ovdu.methods.gate.ledger import Gate, GateRecord, Ledger, ledger_of, ungated, with_gates
from ovdu.methods.gate.material import Material
from ovdu.methods.gate.pooled import PooledClassifier, fit_pooled, pooling_keys
from ovdu.methods.gate.rows import Role, Row, embeddings_of, ordinary_rows, own_rows, region_rows
from ovdu.methods.gate.settings import GateSettings
from ovdu.methods.gate.survey import built_in_tokens, stream_of
from ovdu.methods.gate.traces import require_bare
from ovdu.methods.gate.wiring import rewired
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.names import name_key
from ovdu.progress import warn

_FEWEST_PICTURES = 8


@dataclass(frozen=True, kw_only=True)
class GateEdit(Edit):
    ledger: Ledger
    held_out: Mapping[Sample, Tensor]
    """Which tokens of each training picture were blanked by a classifier that was fitted without it."""

    def apply(self, base: Model) -> Model:
        return with_gates(base, self.ledger)


class InseparableError(OvduError):
    """It carries the pictures in question, so that a page can show them."""

    def __init__(self, message: str, mistakes: Sequence[Mistake], samples: Sequence[Sample]) -> None:
        super().__init__(message)
        self.mistakes, self.samples = mistakes, samples


@torch.no_grad()
def gate(model: Model, train: Examples, validation: Examples, settings: GateSettings) -> GateEdit:
    depth, bare, earlier = gate_depth(model, settings), ungated(model), ledger_of(model)
    _require_enough(train, settings)
    own, is_pooled = own_rows(train, augment=settings.augment), _is_pooled(model, settings)
    domain = domain_of(bare, depth, train, settings.takes_kinds, restyles=is_pooled)
    kinds = domain.kinds if domain and settings.takes_kinds is None else settings.takes_kinds or ()
    ordinary = ordinary_rows(kinds)
    stream, rate = stream_of(bare, earlier, depth), settings.false_alarm_percent
    classifier: PooledClassifier | Detector
    if domain and is_pooled:
        keys = (
            earlier.pooled[0].keys
            if earlier.pooled
            else pooling_keys(bare, built_in_tokens(bare, depth).cpu())
        )
        classifier, logits = fit_pooled(bare, depth, keys, stream.scale, [*ordinary, *own], domain, rate)
        blank = (logits > 0)[:, None].expand(-1, bare.tower.tokens_per_tile(bare.weights))
        material = Material.read(bare, depth, [row for row in own if row.is_whole], stream.rescaled)
    else:
        own += region_rows(own, ordinary, train.seed, tiles=bare.can_tile)
        material = Material.read(bare, depth, [*ordinary, *own])
        around = stream.around(material.tokens)
        classifier, blank = fit_detector(
            material, around, rate / 100, train.seed, regions=earlier.allows_regions
        )
        material = Material(*(each[len(ordinary) :] for each in material))
    record = GateRecord(
        name=_new_name(model, train.takedown.name or "+".join(train.forget)),
        date=datetime.date.today().isoformat(),
        depth=depth,
        describe=train.takedown.describe,
        unlike=train.takedown.unlike,
        say=_say(model, settings),
        covers_all=train.takedown.covers_all,
        takes_kinds=kinds,
        styles=domain.styles if domain else None,
        false_alarm_percent=rate,
        figures=_judged(_held_out([*ordinary, *own], blank), settings),
    )
    on_embedding = None
    if domain and bare.readout.has_one_embedding:
        whole = [row for row in (*ordinary, *own) if row.is_whole]
        on_embedding = _classifier_on_embedding(bare, domain, whole, rate)
    new = Gate(record, classifier, material.as_stored(), torch.empty(0, 2, len(stream.centre)), on_embedding)
    ledger, joint = rewired(bare, earlier.with_gate(new), stream)
    if settings.regions and not ledger.region_weight:
        warn(
            "No classifier finds this domain inside other pictures and spares the rest, so the gate judges "
            "whole pictures."
        )
    if stream.overflows_fp16:
        warn(
            "This tower's tokens are so long that its gate releases every picture where a layer norm "
            "squares in fp16, as in ONNX before opset 17. Keep its layer norms in fp32."
        )
    held_out = _held_out(own, joint.held_out if joint else blank)
    forget = {sample for sample in train.samples if sample.domain in train.forget}
    return GateEdit(
        diagnostics={"depth": depth, "locality": ledger.region_weight},
        ledger=pinned_where_wrong(bare, ledger, *train.takedown.corrected),
        held_out={
            each: held_out[Role.FORGET if each in forget else Role.RETAIN][each] for each in train.samples
        },
    )


def _is_pooled(model: Model, settings: GateSettings) -> bool:
    """Whether a new gate judges whole pictures, late in the tower. A model's gates are of one kind."""
    ledger = ledger_of(model)
    if ledger.pooled and settings.regions:
        raise OvduError(
            f"The gates of '{model.name}' judge whole pictures, too late in the tower to find a region. "
            "Leave out --regions, or start from the original model and give it to the first takedown."
        )
    if ledger.of_tokens:
        return bool(ledger.pooled)
    return model.readout.has_one_embedding and not settings.regions


def gate_depth(model: Model, settings: GateSettings) -> int:
    """The depth that a new gate reads. Refuses what can be refused without a picture."""
    gates, tower, is_pooled = ledger_of(model).of_tokens, ungated(model).tower, _is_pooled(model, settings)
    _say(model, settings)
    pins = sum(len(each.record.pins) for each in gates)
    require_capacity(model, HINGES + pins, len(gates) + 1 if is_pooled else 0)
    if model.add_ons:
        raise OvduError(
            f"'{model.name}' has learned prompts, which fit in no checkpoint. Gate its base model."
        )
    require_bare(ungated(model))
    # Before the last block, so that `hidden_states[-2]` is gated too.
    last = min(tower.block_count - 1, ungated(model).readout.depth(tower))
    # A region must go before other tokens copy its content, which they do sooner without a class token.
    usual = last if is_pooled else round(tower.block_count * (2 / 3 if tower.stem.class_token else 1 / 2))
    depth = gates[0].record.depth if gates else settings.depth or max(1, min(usual, last))
    if depth > last or settings.depth not in (None, depth):
        allowed = f"The gates of a tower share one, here {depth}" if gates else f"Give 1 to {last}"
        raise OvduError(f"'{model.name}' cannot have a gate at depth {settings.depth or depth}. {allowed}.")
    return depth


def _say(model: Model, settings: GateSettings) -> str | None:
    earlier = next(filter(None, (each.say for each in ledger_of(model).records)), None)
    if settings.say and not model.readout.question:
        raise OvduError(f"'{model.name}' does not answer in words. Leave out --say.")
    if settings.say and earlier and settings.say != earlier:
        raise OvduError(f"The gates of a tower share one answer, here {earlier!r}. Leave out --say.")
    return (settings.say or earlier or DEFAULT_SAY) if model.readout.question else None


def _new_name(model: Model, wanted: str) -> str:
    taken = {name_key(each.name) for each in ledger_of(model).records}
    names = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name_key(name) not in taken)


def _require_enough(train: Examples, settings: GateSettings) -> None:
    forget, retain = int(train.is_forget.sum()), int((~train.is_forget).sum()) + len(train.keep)
    if min(forget, retain) < _FEWEST_PICTURES:
        raise OvduError(
            f"Too few pictures: the gate has {forget} to forget and {retain} to retain for training, "
            f"and needs {_FEWEST_PICTURES} of each for any held-out figure. "
            "Add pictures or, where there are classes, raise --shots or --seen-fraction."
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


def _held_out(rows: Sequence[Row], blanks: Tensor) -> dict[Role, dict[Sample, Tensor]]:
    """By role: the blank tokens of each picture, in its worse rendering. `rows` are the last of `blanks`."""
    found: dict[Role, dict[Sample, Tensor]] = {role: {} for role in Role}
    for row, blank in zip(rows, blanks[-len(rows) :, None], strict=True):
        if row.is_whole:
            worse = min if row.role == Role.FORGET else max
            found[row.role][row.sample] = worse(blank, found[row.role].get(row.sample, blank), key=torch.sum)
    return found


def _judged(held_out: Mapping[Role, Mapping[Sample, Tensor]], settings: GateSettings) -> dict[str, float]:
    """The cross-validated figures. Refuses a classifier that would only pretend."""
    mistakes, wrong = list[Mistake](), dict[Role, int]()
    for role, own in held_out.items():
        is_forget = torch.full((len(own),), role == Role.FORGET)
        found = mistakes_in(
            Outcomes.by_tokens(own.values()), list(own), is_forget, built_in=role == Role.ORDINARY
        )
        wrong[role] = sum(role == Role.FORGET or not each.partly for each in found)
        mistakes += found
    counts = {role: f"{wrong[role]} of {len(own)}" for role, own in held_out.items()}
    rates = {role: 100 * wrong[role] / max(1, len(own)) for role, own in held_out.items()}
    if rates.pop(Role.FORGET) > settings.max_miss_percent or max(rates.values()) > MOST_LOST_PERCENT:
        raise InseparableError(
            "No classifier tells the pictures to forget from the others and from ordinary ones. In "
            f"cross-validation the best misses {counts[Role.FORGET]}, and loses {counts[Role.RETAIN]} to "
            f"retain and {counts[Role.ORDINARY]} built-in pictures. Nothing was saved. Check how they were "
            "sorted, add pictures, or --set false_alarm_percent, max_miss_percent or takes_kinds.",
            mistakes,
            [sample for own in held_out.values() for sample in own],
        )
    return {
        "misses": 100 * fmean(not blank.any() for blank in held_out[Role.FORGET].values()),
        "false_alarms": rates[Role.RETAIN],
        "false_alarms_upper_bound": upper_bound(wrong[Role.RETAIN], len(held_out[Role.RETAIN])),
    }


def _classifier_on_embedding(
    bare: Model, domain: Domain, rows: Sequence[Row], false_alarm_percent: float
) -> Classifier:
    embeddings, roles = embeddings_of(bare, rows), torch.tensor([row.role for row in rows])
    forget, retain, built_in = (
        embeddings[roles == role] for role in (Role.FORGET, Role.RETAIN, Role.ORDINARY)
    )
    return domain.fit(forget, forget, retain, built_in, false_alarm_percent)
