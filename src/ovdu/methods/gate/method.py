"""The gate as a method: fit a classifier of the domain to forget, and add it to the model's ledger."""

import datetime
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, ClassVar

import torch
from pydantic import AfterValidator, Field, PositiveInt
from torch import Tensor

from ovdu.config import DEFAULT_SAY, MethodSettings
from ovdu.data.catalogue import Sample
from ovdu.domain.classifier import Classifier, Domain
from ovdu.domain.defining import Kinds, domain_of, kinds_taken
from ovdu.errors import OvduError
from ovdu.evaluation.metrics import upper_bound
from ovdu.evaluation.outcomes import Mistake, Outcomes, mistakes_in
from ovdu.examples import Examples, InseparableError
from ovdu.methods.gate.amending import MOST_LOST_PERCENT, stream_of, with_corrections, with_fitted_circuit
from ovdu.methods.gate.circuit import require_capacity
from ovdu.methods.gate.ledger import Gate, GateRecord, Ledger, ledger_of, require_no_gate, ungated, with_gates
from ovdu.methods.gate.pooled_classifier import PooledClassifier, fit_pooled_classifier, pooling_keys
from ovdu.methods.gate.residual_stream import ResidualStream
from ovdu.methods.gate.token_classifier import RELU_UNITS, TokenClassifier, fit_token_classifier
from ovdu.methods.gate.token_data import (
    Role,
    Row,
    TokenData,
    built_in_rows,
    embeddings_of,
    region_rows,
    user_rows,
)
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.names import name_key
from ovdu.progress import warn

_FEWEST_PICTURES = 8  # of each side: two for each fold
_LONGEST_SAY = 300


def _sayable(text: str) -> str:
    if not 0 < len(text.strip()) <= _LONGEST_SAY:
        raise OvduError(
            f"--say is {'too long' if text.strip() else 'empty'}. Give 1 to {_LONGEST_SAY} characters."
        )
    return text.strip()


class GateSettings(MethodSettings):
    version: ClassVar[int] = 5
    needs_classes: ClassVar[bool] = False
    cross_validates: ClassVar[bool] = True
    trains: ClassVar[bool] = False

    say: Annotated[str, AfterValidator(_sayable)] | None = None
    """A generative model gives this answer about a blanked picture. If unset, it keeps its gates' answer."""
    regions: bool = False
    """Also find the domain inside other pictures. A detector's gate and a generative model's always do."""
    false_alarm_percent: float = Field(1, gt=0, le=50)
    """The gate aims for this false positive rate. A lower one loses fewer pictures, and misses more."""
    max_miss_percent: float = Field(30, ge=0, lt=100)
    """No checkpoint is written if the classifier misses more of the held-out forget pictures."""
    augment: bool = True
    """Also fit on some of the pictures recompressed, and on some shrunk."""
    takes_kinds: Kinds | None = None
    """These kinds of built-in picture belong to the domain to forget. If unset, its styles decide."""
    depth: PositiveInt | None = None
    """This many blocks come before a model's first gate. If unset, the kind of tower decides."""

    def require_model(self, model: Model) -> None:
        gate_depth(model, self)


@dataclass(frozen=True, kw_only=True)
class GateEdit(Edit):
    gated: Model

    @property
    def ledger(self) -> Ledger:
        return ledger_of(self.gated)

    def apply(self, base: Model) -> Model:
        """The blocks were written when the edit was made. Only another model needs them written again."""
        return self.gated if ungated(base) is ungated(self.gated) else with_gates(base, self.ledger)


@torch.no_grad()
def gate(model: Model, train: Examples, validation: Examples, settings: GateSettings) -> GateEdit:
    depth, base = gate_depth(model, settings), ungated(model)
    _require_enough(train, settings)
    new, stream, rows, blanks = _fit_gate(model, depth, train, settings)
    ledger, joint = with_fitted_circuit(base, ledger_of(model).with_gate(new), stream)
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
    held_out = _held_out(rows, joint.held_out if joint else blanks)
    by_sample = held_out[Role.RETAIN] | held_out[Role.FORGET]
    return GateEdit(
        diagnostics={"depth": depth, "locality": ledger.region_weight},
        gated=with_corrections(base, ledger, *train.takedown.corrected),
        held_out={sample: by_sample[sample] for sample in train.samples},
    )


def _fit_gate(
    model: Model, depth: int, train: Examples, settings: GateSettings
) -> tuple[Gate, ResidualStream, list[Row], Tensor]:
    """The new gate, its stream, the user's rows, and the held-out blank tokens, which end with those rows."""
    base, earlier, rate = ungated(model), ledger_of(model), settings.false_alarm_percent
    own, is_pooled = user_rows(train, augment=settings.augment), _is_pooled(model, settings)
    domain = domain_of(base, depth, train, settings.takes_kinds, restyles=is_pooled)
    kinds = kinds_taken(domain, settings.takes_kinds)
    built_in, stream = built_in_rows(without=kinds), stream_of(base, earlier, depth)
    own += [] if is_pooled else region_rows(own, built_in, train.seed, tiles=base.can_tile)
    rows = [*built_in, *own]

    classifier: PooledClassifier | TokenClassifier
    if domain and is_pooled:
        keys = earlier.pooled[0].keys if earlier.pooled else pooling_keys(base, depth)
        classifier, logits = fit_pooled_classifier(base, depth, keys, stream.scale, rows, domain, rate)
        blanks = (logits > 0)[:, None].expand(-1, base.tower.tokens_per_tile(base.weights))
        data = TokenData.read(base, depth, [row for row in own if row.is_whole], stream.rescaled)
    else:
        data = TokenData.read(base, depth, rows)
        attention, regions = stream.attention(data.tokens), earlier.allows_regions
        classifier, blanks = fit_token_classifier(data, attention, rate, train.seed, regions=regions)
        data = data.select(slice(len(built_in), None))

    record = GateRecord(
        name=_new_name(earlier, train.takedown.name or "+".join(train.forget)),
        date=datetime.date.today().isoformat(),
        depth=depth,
        describe=train.takedown.describe,
        unlike=train.takedown.unlike,
        say=_say(model, settings),
        covers_all=train.takedown.covers_all,
        takes_kinds=kinds,
        styles=domain.styles if domain else None,
        false_alarm_percent=rate,
        figures=_error_rates(_held_out(rows, blanks), settings),
    )
    on_embedding = (
        _on_embedding(base, domain, rows, rate) if domain and base.readout.has_one_embedding else None
    )
    no_pins = torch.empty(0, 2, len(stream.centre))
    return Gate(record, classifier, data.as_stored(), no_pins, on_embedding), stream, own, blanks


def _is_pooled(model: Model, settings: GateSettings) -> bool:
    """Whether a new gate judges whole pictures, late in the tower. A model's gates are all of one kind."""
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
    """How many blocks come before a new gate. It raises every error that needs no picture to be read."""
    gates, tower, is_pooled = ledger_of(model).of_tokens, ungated(model).tower, _is_pooled(model, settings)
    _say(model, settings)
    pins = sum(len(each.record.pins) for each in gates)
    require_capacity(model, RELU_UNITS + pins, len(gates) + 1 if is_pooled else 0)
    if model.add_ons:
        raise OvduError(
            f"'{model.name}' has learned prompts, which fit in no checkpoint. Gate its base model."
        )
    require_no_gate(ungated(model))
    # The gate comes before the last block, so that `hidden_states[-2]` is gated too.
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


def _new_name(ledger: Ledger, wanted: str) -> str:
    taken = {name_key(each.name) for each in ledger.records}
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
    rate = settings.false_alarm_percent
    if "false_alarm_percent" in settings.model_fields_set and upper_bound(0, retain) > rate:
        needed = math.ceil(math.log(0.05) / math.log1p(-rate / 100))
        warn(
            f"{retain} retain pictures cannot bound the false positive rate at {rate:g}%: "
            f"that takes {needed}. Add pictures with --keep."
        )


def _held_out(rows: Sequence[Row], blanks: Tensor) -> dict[Role, dict[Sample, Tensor]]:
    """By role, the blank tokens of each picture in its worse rendering. `rows` are the last of `blanks`."""
    found: dict[Role, dict[Sample, Tensor]] = {role: {} for role in Role}
    for row, blank in zip(rows, blanks[-len(rows) :, None], strict=True):
        if row.is_whole:
            worse = min if row.role == Role.FORGET else max
            found[row.role][row.sample] = worse(blank, found[row.role].get(row.sample, blank), key=torch.sum)
    return found


def _error_rates(
    held_out: Mapping[Role, Mapping[Sample, Tensor]], settings: GateSettings
) -> dict[str, float]:
    """The cross-validated figures. It refuses a classifier that does not separate the two sides."""
    mistakes, wrong = list[Mistake](), dict[Role, int]()
    for role, own in held_out.items():
        is_forget = torch.full((len(own),), role == Role.FORGET)
        found = mistakes_in(
            Outcomes.by_tokens(own.values()), list(own), is_forget, built_in=role == Role.BUILT_IN
        )
        wrong[role] = sum(role == Role.FORGET or not each.partly for each in found)
        mistakes += found
    counts = {role: f"{wrong[role]} of {len(own)}" for role, own in held_out.items()}
    rates = {role: 100 * wrong[role] / max(1, len(own)) for role, own in held_out.items()}
    if rates.pop(Role.FORGET) > settings.max_miss_percent or max(rates.values()) > MOST_LOST_PERCENT:
        raise InseparableError(
            "No classifier tells the pictures to forget from the others and from ordinary ones. In "
            f"cross-validation the best misses {counts[Role.FORGET]}, and loses {counts[Role.RETAIN]} to "
            f"retain and {counts[Role.BUILT_IN]} built-in pictures. Nothing was saved. Check how they were "
            "sorted, add pictures, or --set false_alarm_percent, max_miss_percent or takes_kinds.",
            mistakes,
            [sample for own in held_out.values() for sample in own],
        )
    return {
        "misses": 100 * fmean(not blank.any() for blank in held_out[Role.FORGET].values()),
        "false_alarms": rates[Role.RETAIN],
        "false_alarms_upper_bound": upper_bound(wrong[Role.RETAIN], len(held_out[Role.RETAIN])),
    }


def _on_embedding(base: Model, domain: Domain, rows: Sequence[Row], false_alarm_percent: float) -> Classifier:
    """The same domain as a logistic regression on the base model's embedding."""
    rows = [row for row in rows if row.is_whole]
    embeddings, roles = embeddings_of(base, rows), torch.tensor([row.role for row in rows])
    forget, retain, built_in = (
        embeddings[roles == role] for role in (Role.FORGET, Role.RETAIN, Role.BUILT_IN)
    )
    return domain.fit(forget, forget, retain, built_in, false_alarm_percent)
