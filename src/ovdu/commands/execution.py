"""Carrying a job out: edit, measure, and fill the run folder."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from ovdu.commands.findings import report_findings
from ovdu.commands.job import Job
from ovdu.commands.measuring import (
    beside_earlier_gates,
    coverage_of,
    cross_validated,
    of_pictures,
    of_weights,
    with_affordable_test,
)
from ovdu.errors import OvduError
from ovdu.files import staged
from ovdu.gate.ledger import GatedModel, ledger_of
from ovdu.gate.method import GateEdit
from ovdu.methods.selection import select
from ovdu.models.edit import Edit, write_edit
from ovdu.models.model import Model
from ovdu.progress import recorded_notes, recorded_warnings
from ovdu.runs.card import copy_licence, write_card
from ovdu.runs.checkpoint import own_dtype, save_checkpoint
from ovdu.runs.folder import CHECKPOINT, EDIT, LEDGER, finish, writing_to
from ovdu.runs.ledger_file import write_ledger
from ovdu.runs.page import write_page
from ovdu.runs.record import RunRecord
from ovdu.scoring.comparison import Comparison
from ovdu.scoring.general import score_general


@dataclass(frozen=True)
class Result:
    record: RunRecord
    base: Model
    start: Model
    edited: Model
    comparison: Comparison | None


def execute(job: Job, base: Model, start: Model) -> Result:
    """`start` is `base` with every earlier edit. The method goes on from it. Figures are against `base`."""
    started, settings = time.perf_counter(), job.method_settings_for(start)
    with recorded_warnings() as warnings, recorded_notes() as notes:
        if job.settings.select:
            settings, edit = select(job.method, start, job.train, job.validation, settings, job.search)
        else:
            edit = job.method(start, job.train, job.validation, settings)
        edited, diagnostics, edited_at = edit.apply(start), _plain_diagnostics(job, edit), time.perf_counter()

        held_out = edit.held_out if isinstance(edit, GateEdit) and job.heap else {}
        split = with_affordable_test(job, edited)
        counted, earlier = beside_earlier_gates(base, start, edited, split, list(held_out))
        test = [sample for sample in split.test if sample in counted]
        comparison = Comparison.of(base, edited, split.testing_on(test), job.settings.templates)
        figures = of_weights(base, edited) | of_pictures(comparison)
        if job.heap:
            blank = {sample: held_out[sample] for sample in counted}
            figures |= cross_validated(blank, comparison, figures)
            figures["coverage"] = coverage_of(job.heap, base, edited, set(held_out) - set(counted))
        general = tuple(score_general(each, base, edited, job.settings.templates) for each in job.general)
        report_findings(comparison, general)
    record = RunRecord(
        data=job.source,
        settings=job.settings,
        method_settings=settings.model_dump(mode="json"),
        method_sha256=job.method.source_sha256,
        method_version=settings.version,
        seen_classes=job.split.seen,
        general=general,
        warnings=tuple(dict.fromkeys((*base.warnings, *job.warnings, *warnings))),
        notes=(*job.notes, *notes),
        data_notes=job.notes,
        measured_gate=edit.ledger.records[-1].name if isinstance(edit, GateEdit) else None,
        earlier=earlier,
        seconds={"edit": edited_at - started, "scoring": time.perf_counter() - edited_at},
        diagnostics=diagnostics,
        kept_pictures=tuple(sample.sha256 for sample in job.train.keep),
        also_fitted=tuple(sorted(job.inherited.union(sample.sha256 for sample in held_out))),
        **figures,
    )
    return Result(record, base, start, edited, comparison)


def _plain_diagnostics(job: Job, edit: Edit) -> Any:
    try:
        return to_jsonable_python(dict(edit.diagnostics), inf_nan_mode="null")
    except PydanticSerializationError as error:
        raise OvduError(
            f"The diagnostics of {job.method.name} must be plain JSON values: {error}."
        ) from error


def save(result: Result, folder: Path, *, with_checkpoint: bool) -> None:
    """Fill and finish a folder that `claimed` holds."""
    record, edited = result.record, result.edited
    with writing_to(folder):
        write_edit(folder / EDIT, result.base, edited, ledger_of(edited).blocks, reversible=with_checkpoint)
        if isinstance(edited, GatedModel):
            write_ledger(folder / LEDGER, edited)
        if with_checkpoint and not record.has_add_ons:
            with staged(folder / CHECKPOINT) as staging:
                checkpoint = save_checkpoint(staging, edited, own_dtype(edited))
                record = record.model_copy(update={"checkpoint": checkpoint})
                write_card(staging, record, edited)
                copy_licence(staging, result.base, result.start)
        write_page(folder, result.comparison, record)
        finish(folder, record)
