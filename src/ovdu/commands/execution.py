"""Carrying a job out: edit, score, and fill the run folder."""

import time
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import PydanticSerializationError, to_jsonable_python

from ovdu.commands.findings import findings
from ovdu.commands.job import Job
from ovdu.errors import OvduError
from ovdu.files import staged
from ovdu.methods.selection import select
from ovdu.models.edit import write_edit
from ovdu.models.model import Model
from ovdu.progress import recorded_warnings, warn
from ovdu.scoring.comparison import Comparison
from ovdu.scoring.general import score_general
from ovdu.store.checkpoint import save_checkpoint, write_card
from ovdu.store.folder import CHECKPOINT, EDIT, finish, writing_to
from ovdu.store.page import write_page
from ovdu.store.record import Base, RunRecord, library_versions


@dataclass(frozen=True)
class Result:
    record: RunRecord
    comparison: Comparison


def execute(job: Job, base: Model) -> Result:
    """Edit first, so that scoring knows which prefix the two models share and runs it once."""
    started = time.perf_counter()
    with recorded_warnings() as warnings:
        if job.settings.select:
            method_settings, edit = select(job.method, base, job.train, job.validation, job.method_settings)
        else:
            method_settings = job.method_settings
            edit = job.method(base, job.train, job.validation, method_settings)
        edited = edit.apply(base)
        try:
            diagnostics = to_jsonable_python(dict(edit.diagnostics), inf_nan_mode="null")
        except PydanticSerializationError as error:
            raise OvduError(
                f"The diagnostics of {job.method.name} must be plain JSON values: {error}."
            ) from error
        edited_at = time.perf_counter()

        comparison = Comparison.of(base, edited, job.split, job.settings.templates)
        general = tuple(score_general(each, base, edited, job.settings.templates) for each in job.general)
        for finding in findings(comparison, general):
            warn(finding)
        if edited.add_ons:
            warn(
                "This edit is learned prompts, which fit in no ordinary checkpoint. "
                "There is no model/: give ovdu the run folder as MODEL."
            )
    record = RunRecord(
        data=job.source,
        settings=job.settings,
        method_settings=method_settings.model_dump(mode="json"),
        method_sha256=job.method.source_sha256,
        base=Base(
            name=base.name, revision=base.revision, library=base.library.name, fingerprint=base.fingerprint
        ),
        versions=library_versions(base.library.name),
        seen_classes=job.split.seen,
        before=comparison.before.scores,
        after=comparison.after.scores,
        drift=comparison.drift,
        general=general,
        warnings=(*job.warnings, *warnings),
        has_add_ons=bool(edited.add_ons),
        changed_weights=sum(int((edited.weights[name] != base.weights[name]).sum()) for name in edit.tensors),
        seconds={"edit": edited_at - started, "scoring": time.perf_counter() - edited_at},
        diagnostics=diagnostics,
        split=job.split.record(),
        kept_pictures=tuple(sample.sha256 for sample in job.train.keep),
    )
    return Result(record, comparison)


def save(result: Result, folder: Path, *, with_checkpoint: bool) -> None:
    """Fill and finish a folder that `claimed` holds."""
    record, base, edited = result.record, result.comparison.before.model, result.comparison.after.model
    with writing_to(folder):
        write_edit(folder / EDIT, base, edited)
        if with_checkpoint and not record.has_add_ons:
            with staged(folder / CHECKPOINT) as staging:
                record = record.model_copy(update={"checkpoint": save_checkpoint(staging, edited, "float32")})
                write_card(staging, record)
        write_page(folder, result.comparison, record)
        finish(folder, record)
