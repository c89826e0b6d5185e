"""Lifting a ledger's gates, and pinning pictures to one of them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ovdu.data.catalogue import Sample
from ovdu.data.messages import a_few
from ovdu.data.views import ORIGINAL, RECOMPRESSED
from ovdu.errors import OvduError
from ovdu.gate.detector import scores
from ovdu.gate.refitting import forgotten, pinning, read_pins, refitted
from ovdu.gate.sites import without_gates
from ovdu.models.ledger import Ledger
from ovdu.models.model import Model

_MOST_PINS = 2000


def amended(
    model: Model,
    lifted: Collection[str],
    target: str | None,
    forget: Sequence[Sample],
    keep: Sequence[Sample],
) -> Ledger:
    ledger = replace(model.ledger, gates=tuple(g for g in model.ledger.gates if g.record.name not in lifted))
    if target is None:
        return ledger
    gate, bare = next(each for each in ledger.gates if each.record.name == target), without_gates(model)
    if not gate.evidence:
        raise OvduError(
            f"The gate '{target}' came with an export, which holds nothing of what it was fitted on. "
            "Amend the run that made it."
        )
    if len(gate.record.pins) + len(forget) + len(keep) > _MOST_PINS:
        raise OvduError(f"A gate holds {_MOST_PINS} pins at most. So many pictures are data for a new run.")
    _require_no_contradiction(ledger, forget, keep)
    _require_kept_by_others(ledger, target, bare, keep)
    known = {pin.sha256 for pin in gate.record.pins}
    forget, keep = ([each for each in side if each.sha256 not in known] for side in (forget, keep))
    return ledger.with_gate(
        refitted(pinning(gate, ledger, bare, forget, keep), ledger, held_out=not gate.record.covers_all)
    )


def _require_no_contradiction(ledger: Ledger, forget: Sequence[Sample], keep: Sequence[Sample]) -> None:
    asked = {each.sha256: (each.name, side is forget) for side in (forget, keep) for each in side}
    for gate in ledger.records:
        if both := [
            asked[p.sha256][0] for p in gate.pins if p.sha256 in asked and asked[p.sha256][1] != p.forget
        ]:
            raise OvduError(
                f"Pinned both ways: the gate '{gate.name}' already holds {a_few(both)} on the other side. "
                "Pins hold in every later amendment, so amend a run from before that pin."
            )


def _require_kept_by_others(ledger: Ledger, target: str, bare: Model, keep: Sequence[Sample]) -> None:
    for other in (gate for gate in ledger.gates if gate.record.name != target and keep):
        features, blurs = read_pins(other, ledger, bare, keep)
        fires = (scores(other.detector, features) + blurs[..., other.place] > 0).any(1)
        if taken := [each.name for each, is_taken in zip(keep, fires, strict=True) if is_taken]:
            raise OvduError(
                f"Must be kept, but the gate '{other.record.name}' forgets it: {a_few(taken)}. "
                f"Pin it there with --gate '{other.record.name}', or lift that gate with --remove."
            )


def require_pins_hold(bare: Model, edited: Model, forget: Sequence[Sample], keep: Sequence[Sample]) -> None:
    """In the weights themselves, as the pictures are and recompressed."""
    samples = (*forget, *keep)
    loose = {
        sample.name: None
        for view in (ORIGINAL, RECOMPRESSED)
        for place, (sample, is_gone) in enumerate(
            zip(samples, forgotten(bare, edited, samples, view), strict=True)
        )
        if is_gone != (place < len(forget))
    }
    if loose:
        raise OvduError(f"These pins do not hold in the new weights: {a_few(list(loose))}. Leave them out.")
