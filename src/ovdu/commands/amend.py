"""`amend`: pin pictures to a side or lift a gate, from what a run stored."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ovdu.commands.execution import Result, outcome, save
from ovdu.commands.findings import describe_coverage, report_findings
from ovdu.data.catalogue import Sample
from ovdu.data.messages import a_few
from ovdu.data.pictures import require_readable
from ovdu.errors import OvduError
from ovdu.gate.amending import amended, require_pins_hold
from ovdu.gate.covering import Side, coverage, sides_under
from ovdu.gate.refitting import checked, forgotten, refitted, taken_by
from ovdu.gate.sites import rebuilt, without_gates
from ovdu.models.differences import under
from ovdu.models.ledger import Ledger
from ovdu.models.model import Model
from ovdu.names import match_name
from ovdu.progress import note, recorded_notes, recorded_warnings
from ovdu.runs.checkpoint import checkpoint_bytes
from ovdu.runs.folder import claimed, require_room
from ovdu.runs.readings import read_readings, recalled, with_sides
from ovdu.runs.record import FORMAT_VERSION, library_versions
from ovdu.runs.run import Run, load_model, open_run

Paths = str | Path | Sequence[str | Path]


def amend(
    run: str | Path | Run,
    *,
    out: str | Path,
    must_forget: Paths = (),
    must_keep: Paths = (),
    remove: str | Sequence[str] = (),
    gate: str | None = None,
    device: str | None = None,
) -> Run:
    """Write a new run to `out`, in which the pictures or folders `must_forget` and `must_keep` are pinned.

    Pins go to the latest gate, or to the one named `gate`. The gates named in `remove` are lifted.
    """
    parent, folder, started = open_run(run), Path(out).expanduser().absolute(), time.perf_counter()
    names = _gate_names(parent)
    lifted = {match_name("gate", name, names) for name in ([remove] if isinstance(remove, str) else remove)}
    left = [name for name in names if name not in lifted]
    if folder.resolve().is_relative_to(parent.folder.resolve()):
        raise OvduError(
            f"An amendment leaves {parent.folder} as it is. Give a new folder outside it as --out."
        )
    forget, keep = _pins(must_forget, must_keep)
    if not (lifted or forget or keep):
        raise OvduError("There is nothing to amend. Give --must-forget, --must-keep or --remove.")
    if (forget or keep) and not left:
        raise OvduError("No gate would be left to hold the pins. Leave them out, or --remove fewer gates.")
    target = match_name("gate", gate, left) if gate else left[-1] if forget or keep else None
    with claimed(folder):
        model = load_model(parent, device=device)
        if model.fingerprint != parent.edited_fingerprint:
            raise OvduError(f"The run's checkpoint is rounded. Run ovdu export {parent.folder} first.")
        require_room(folder, checkpoint_bytes(model))
        with recorded_warnings() as warnings, recorded_notes() as notes:
            bare = without_gates(model)
            ledger = amended(model, lifted, target, forget, keep)
            edited = checked(model, ledger).apply(model)
            require_pins_hold(bare, edited, forget, keep)
            result = _measure(parent, model, edited, [*forget, *keep])
        moved = _changed_sides(model.ledger, ledger)
        were = forgotten(bare, model, [*forget, *keep])
        for place, (sample, was) in enumerate(zip((*forget, *keep), were, strict=True)):
            moved.pop(sample.sha256, None)
            if was != (place < len(forget)):
                moved[sample.sha256] = Side.of(sample.name, not was)
        changes = {
            "warnings": tuple(warnings),
            "notes": (*parent.data_notes, *notes),
            "changed_sides": tuple(moved.values()),
            "seconds": {"edit": time.perf_counter() - started, "scoring": 0.0},
        }
        save(replace(result, record=result.record.model_copy(update=changes)), folder, with_checkpoint=True)
    return open_run(folder)


def _gate_names(run: Run) -> list[str]:
    if not (run.gates and run.checkpoint):
        raise OvduError(
            f"{run.folder} has no ledger of gates to amend. Its edit can stay as a fixed layer under a new "
            f"gate: ovdu unlearn DATA --forget NAME --method gate --model {run.folder} --out RUN"
        )
    return [gate.name for gate in run.gates]


def _pins(must_forget: Paths, must_keep: Paths) -> tuple[list[Sample], list[Sample]]:
    forget, keep = (
        {sample.sha256: sample for sample in require_readable(paths)} for paths in (must_forget, must_keep)
    )
    if both := [
        " = ".join(dict.fromkeys((forget[key].name, keep[key].name))) for key in forget if key in keep
    ]:
        raise OvduError(f"Pinned both to forget and to keep: {a_few(both)}. Give each picture one side.")
    return list(forget.values()), list(keep.values())


def _changed_sides(before: Ledger, after: Ledger) -> dict[str, Side]:
    """Among all the pictures that the gates were fitted or tested on, by hash."""
    moved: dict[str, Side] = {}
    for gate in (each for each in before.gates if each.evidence):
        old, new = sides_under(gate, before), sides_under(gate, after)
        moved |= {key[1]: Side.of(key[0], new[key]) for key in old if old[key] != new[key]}
    return moved


def _measure(parent: Run, model: Model, edited: Model, pins: Sequence[Sample]) -> Result:
    """The parent's test pictures, less those that are now pinned, through the new detectors."""
    stored, ledger = read_readings(parent), edited.ledger
    ((site, features),) = under("features", stored).items()
    own = next((gate for gate in ledger.gates if gate.record.name == parent.measured_gate), None)
    measured, covered = edited, None
    if parent.coverage and own:
        covered = coverage(own, edited, {}, {pin.sha256 for gate in ledger.records for pin in gate.pins})
        measured = rebuilt(edited, ledger.with_gate(refitted(own, ledger, held_out=True))).apply(edited)
    is_taken = taken_by([gate for gate in measured.ledger.gates if gate.record.site == site], features).any(0)
    pinned = {sample.sha256 for sample in pins}
    rows = torch.tensor([entry.sha256 not in pinned for entry in parent.split.test]).nonzero()[:, 0]
    bare = without_gates(model)
    comparison = recalled(parent, with_sides(stored, is_taken), (bare, measured), rows)
    if comparison.is_forget.all() or not comparison.is_forget.any():
        raise OvduError("These pins leave one side without a test picture. Make a new run with them as data.")
    note("The figures follow from the stored test pictures' features. ovdu audit measures them afresh.")
    if own:
        report_findings(comparison, ())
    describe_coverage(covered)
    changes = {
        "format_version": FORMAT_VERSION,
        "base": parent.base.model_copy(update={"fingerprint": bare.fingerprint}),
        "versions": library_versions(model.library.name),
        "general": (),
        "checkpoint": None,
        "coverage": covered,
        "also_fitted": tuple(sorted({*parent.also_fitted, *pinned})),
        "amended": str(parent.folder),
    }
    record = parent.record.model_copy(update=changes | outcome(comparison, edited))
    return Result(record, comparison, edited, {site: features[rows]})
