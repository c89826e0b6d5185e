"""Carrying a job out: edit, score, and fill the run folder."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python
from torch import Tensor

from ovdu.commands.findings import describe_coverage, report_findings
from ovdu.commands.job import Job
from ovdu.errors import OvduError
from ovdu.files import staged
from ovdu.gate.covering import Coverage, coverage, holding_out
from ovdu.gate.refitting import checked, features_for, pinning, refitted
from ovdu.gate.sites import SITES
from ovdu.gate.traces import require_gates_spared
from ovdu.methods.selection import select
from ovdu.models.edit import Edit, write_edit
from ovdu.models.ledger import LEDGER, write_ledger
from ovdu.models.model import Model
from ovdu.progress import recorded_notes, recorded_warnings, warn
from ovdu.runs.card import write_card
from ovdu.runs.checkpoint import own_dtype, save_checkpoint
from ovdu.runs.folder import CHECKPOINT, EDIT, HELD_OUT, finish, writing_to
from ovdu.runs.page import write_page
from ovdu.runs.readings import write_readings
from ovdu.runs.record import Base, RunRecord, library_versions
from ovdu.runs.run import as_tiled
from ovdu.scoring.comparison import Comparison
from ovdu.scoring.general import score_general


@dataclass(frozen=True)
class Result:
    record: RunRecord
    comparison: Comparison
    edited: Model
    """The one that was measured, or its refit on every picture."""
    features: dict[str, Tensor] = field(default_factory=dict)
    """What a new gate reads of the test pictures, under its site."""


def execute(job: Job, base: Model, *, amendable: bool = True) -> Result:
    """Edit first, so that scoring knows which prefix the two models share and runs it once."""
    started, base = time.perf_counter(), as_tiled(base, job.settings)
    with recorded_warnings() as warnings, recorded_notes() as notes:
        if job.settings.select:
            method_settings, edit = select(
                job.method, base, job.train, job.validation, job.method_settings, job.search
            )
        else:
            method_settings = job.method_settings
            edit = job.method(base, job.train, job.validation, method_settings)
        edited = measured = edit.apply(base)
        if edit.ledger is None:
            require_gates_spared(base, {**edit.tensors, **edit.add_ons})
        diagnostics = _plain_diagnostics(job, edit)
        edited_at = time.perf_counter()
        comparison = Comparison.of(base, measured, job.split, job.settings.templates)
        features, covered = dict[str, Tensor](), None
        if edit.ledger and (amendable or job.heap):
            gate = edit.ledger.gates[-1]
            features[gate.record.site] = features_for(gate, base, job.split.test)
            edited, covered = _with_other_pictures(job, measured)
        general = tuple(score_general(each, base, edited, job.settings.templates) for each in job.general)
        report_findings(comparison, general)
        describe_coverage(covered)
    record = RunRecord(
        data=job.source,
        settings=job.settings,
        method_settings=method_settings.model_dump(mode="json"),
        method_sha256=job.method.source_sha256,
        method_version=method_settings.version,
        base=Base(
            name=base.name, revision=base.revision, library=base.library.name, fingerprint=base.fingerprint
        ),
        versions=library_versions(base.library.name),
        seen_classes=job.split.seen,
        general=general,
        warnings=(*job.warnings, *warnings),
        notes=(*job.notes, *notes),
        data_notes=job.notes,
        measured_gate=edit.ledger.records[-1].name if edit.ledger else None,
        seconds={"edit": edited_at - started, "scoring": time.perf_counter() - edited_at},
        diagnostics=diagnostics,
        kept_pictures=tuple(sample.sha256 for sample in job.train.keep),
        also_fitted=tuple(sorted(job.inherited.union(job.train.takedown.targets))),
        coverage=covered,
        **outcome(comparison, edited),
    )
    return Result(record, comparison, edited, features)


def outcome(comparison: Comparison, edited: Model) -> dict[str, Any]:
    """The fields of a record that follow from the weights and their figures."""
    base, gates = comparison.before.model, edited.ledger.records
    changed = (name for name in base.weights if edited.digests[name] != base.digests[name])
    return {
        "before": comparison.before.scores,
        "after": comparison.after.scores,
        "drift": comparison.drift,
        "split": comparison.split.record(),
        "has_add_ons": bool(edited.add_ons),
        "changed_weights": sum(int((edited.weights[name] != base.weights[name]).sum()) for name in changed),
        "edited_fingerprint": edited.fingerprint,
        "gates": gates,
        "room_for_gates": SITES[gates[-1].site].capacity(edited) if gates else None,
        "talks": edited.talks,
    }


def _plain_diagnostics(job: Job, edit: Edit) -> Any:
    try:
        return to_jsonable_python(dict(edit.diagnostics), inf_nan_mode="null")
    except PydanticSerializationError as error:
        raise OvduError(
            f"The diagnostics of {job.method.name} must be plain JSON values: {error}."
        ) from error


def _with_other_pictures(job: Job, measured: Model) -> tuple[Model, Coverage | None]:
    """The new gate keeps the test pictures as evidence. That of a heap is refitted on all of it."""
    heap, fitted = job.heap, {each.sha256 for each in (*job.train.samples, *job.train.takedown.unsure)}
    if heap:
        sides = {each: heap.side(each) for each in heap.samples if each.sha256 not in fitted}
    else:
        sides = {each: 1 if each.domain in job.split.forget else -1 for each in job.split.test}
    gate = holding_out(
        measured.ledger.gates[-1], measured, list(sides), list(sides.values()), job.train.takedown
    )
    if not heap:
        return replace(measured, ledger=measured.ledger.with_gate(gate)), None
    try:
        gate = refitted(
            pinning(gate, measured.ledger, measured, *heap.corrected()), measured.ledger, held_out=False
        )
    except OvduError as error:
        warn(f"The pictures that were moved by hand count as labels, and not as pins. {error}")
        gate = refitted(gate, measured.ledger, held_out=False)
    edited = checked(measured, measured.ledger.with_gate(gate)).apply(measured)
    return edited, coverage(gate, edited, {each.sha256: each for each in heap.samples}, ())


def save(result: Result, folder: Path, *, with_checkpoint: bool) -> None:
    """Fill and finish a folder that `claimed` holds."""
    record, comparison, edited = result.record, result.comparison, result.edited
    with writing_to(folder):
        write_edit(folder / EDIT, comparison.before.model, edited)
        if record.coverage:
            write_edit(folder / HELD_OUT, edited, comparison.after.model)
        if with_checkpoint and edited.ledger.gates:
            write_ledger(folder / LEDGER, edited.ledger, edited.weights, edited.tower_key)
        if with_checkpoint and result.features:
            write_readings(folder, comparison, result.features)
        if with_checkpoint and not record.has_add_ons:
            with staged(folder / CHECKPOINT) as staging:
                checkpoint = save_checkpoint(staging, edited, own_dtype(edited))
                record = record.model_copy(update={"checkpoint": checkpoint})
                write_card(staging, record, edited)
        write_page(folder, comparison, record)
        finish(folder, record)
