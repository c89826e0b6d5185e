"""Lifting a ledger's gates, and pinning pictures to one of them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from ovdu.data.catalogue import Sample
from ovdu.errors import OvduError, a_few
from ovdu.evaluation.outcomes import Outcomes
from ovdu.methods.gate.circuit import require_capacity
from ovdu.methods.gate.detector import normalised
from ovdu.methods.gate.fitting import HINGES
from ovdu.methods.gate.ledger import Ledger, PoolGate, with_gates
from ovdu.methods.gate.pins import Pin, read_pins
from ovdu.methods.gate.survey import stream_of
from ovdu.methods.gate.wiring import rewired
from ovdu.models.model import Model
from ovdu.progress import warn

MOST_PINS = 2000


@torch.no_grad()
def lifted(bare: Model, ledger: Ledger, names: Collection[str]) -> Ledger:
    if ledger.wiring and not names:
        return replace(
            ledger, wiring=replace(ledger.wiring, stream=stream_of(bare, ledger, ledger.wiring.depth))
        )
    left = tuple(gate for gate in ledger.gates if gate.record.name not in names)
    return rewired(bare, replace(ledger, gates=left))[0]


def pinned(
    bare: Model, ledger: Ledger, name: str, forget: Sequence[Sample], keep: Sequence[Sample]
) -> Ledger:
    """With these pins on the gate of that name, once they are seen to hold in the weights."""
    gate = next(each for each in ledger.gates if each.record.name == name)
    if isinstance(gate, PoolGate):
        raise OvduError(
            f"The gate '{name}' is in the pooling head, and takes no more pins. Lift it with --remove, and "
            "forget its domain again with ovdu unlearn."
        )
    asked = {each.sha256: (each, side is forget) for side in (forget, keep) for each in side}
    held = {pin.sha256: pin.forget for each in ledger.records for pin in each.pins}
    if both := [each.name for key, (each, side) in asked.items() if held.get(key, side) != side]:
        raise OvduError(
            f"Pinned both ways: a gate already holds {a_few(both)} on the other side. "
            "Pins hold in every later amendment, so amend a run from before that pin."
        )
    if len(held.keys() | asked.keys()) > MOST_PINS:
        raise OvduError(f"A model holds {MOST_PINS} pins at most. So many pictures are data for a new run.")
    require_capacity(bare, HINGES + len(held.keys() | asked.keys()), len(ledger.pooled))
    if new := [(each, side) for key, (each, side) in asked.items() if key not in held]:
        norm = ledger.wiring.stream.rescaled if ledger.wiring and ledger.pooled else normalised
        beside = tuple(each.name for each in ledger.records)
        pins = (
            *gate.record.pins,
            *(Pin(name=each.name, sha256=each.sha256, forget=side, beside=beside) for each, side in new),
        )
        means = read_pins(bare, gate.record.depth, [each for each, _ in new], norm)
        record = gate.record.model_copy(update={"pins": pins})
        ledger = ledger.with_gate(replace(gate, record=record, pinned=torch.cat([gate.pinned, means])))
    if loose := [each.name for side in _on_the_wrong_side(bare, ledger, forget, keep) for each in side]:
        raise OvduError(f"These pins do not hold in the new weights: {a_few(loose)}. Leave them out.")
    return ledger


def pinned_where_wrong(
    bare: Model, ledger: Ledger, forget: Sequence[Sample], keep: Sequence[Sample]
) -> Ledger:
    """A reviewer's corrections were labels of the newest gate's fit. What it did not learn is pinned."""
    wrong = _on_the_wrong_side(bare, ledger, forget, keep)
    if not any(wrong):
        return ledger
    try:
        return pinned(bare, ledger, ledger.records[-1].name, *wrong)
    except OvduError as error:
        warn(f"The pictures that were moved by hand count as labels, and not as pins. {error}")
        return ledger


def _on_the_wrong_side(
    bare: Model, ledger: Ledger, forget: Sequence[Sample], keep: Sequence[Sample]
) -> tuple[list[Sample], list[Sample]]:
    samples, is_forget = (*forget, *keep), torch.arange(len(forget) + len(keep)) < len(forget)
    found = Outcomes.as_served(bare, with_gates(bare, ledger), samples, is_forget)
    is_right = torch.where(is_forget, found.forgotten, found.kept).tolist()
    wrong = {sample for sample, right in zip(samples, is_right, strict=True) if not right}
    return [each for each in forget if each in wrong], [each for each in keep if each in wrong]
