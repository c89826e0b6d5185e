"""Carrying a job out: edit, measure, and fill the run folder."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from ovdu.commands.inheriting import Change
from ovdu.commands.job import Job
from ovdu.commands.measuring import (
    beside_earlier_gates,
    coverage_of,
    no_better_than,
    of_pictures,
    of_weights,
    with_affordable_test,
)
from ovdu.errors import OvduError
from ovdu.evaluation.comparison import Comparison, score_general
from ovdu.evaluation.evidence import Evidence
from ovdu.evaluation.metrics import has_suffered
from ovdu.files import staged
from ovdu.methods.gate.ledger import GatedModel, ledger_of
from ovdu.methods.gate.method import GateEdit
from ovdu.methods.training.selection import select
from ovdu.models.edit import Edit, write_edit
from ovdu.models.model import Model
from ovdu.progress import note, recorded_notes, recorded_warnings, warn
from ovdu.runs.answer import own_evidence
from ovdu.runs.card import copy_licence, tiles_note, write_card
from ovdu.runs.checkpoint import own_dtype, save_checkpoint
from ovdu.runs.evidence_folder import add_evidence, evidence_of
from ovdu.runs.folder import CHECKPOINT, CLASSIFIER, EDIT, LEDGER, finish, writing_to
from ovdu.runs.ledger_file import write_classifiers, write_ledger
from ovdu.runs.page import write_page
from ovdu.runs.record import RunRecord
from ovdu.runs.run import as_run, run_around

_ONE_LABEL_SHARE = 0.7


@dataclass(frozen=True)
class Result:
    record: RunRecord
    base: Model
    start: Model
    edited: Model
    comparison: Comparison | None
    inherited: Sequence[Evidence] = ()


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
            figures |= no_better_than(blank, comparison, figures, cross_validated=True)
            figures["coverage"] = coverage_of(job.heap, base, edited, set(held_out) - set(counted))
        general = tuple(score_general(each, base, edited, job.settings.templates) for each in job.general)
        inherited: list[Evidence] = []
        if change := _change(job, base, start, edited):
            general += tuple(each for each in change.general() if each.data not in job.settings.general)
            own = {sample: sample.domain in split.forget for sample in (*split.test, *held_out)}
            inherited, figures["changed_sides"] = change.inherit(own)
        _tell_of(comparison)
    sorted_by = {place.sorted_by for place in job.heap.places.values()} if job.heap else set()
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
        by_words="words" in sorted_by and "user" not in sorted_by,
        seconds={"edit": edited_at - started, "scoring": time.perf_counter() - edited_at},
        diagnostics=diagnostics,
        kept_pictures=tuple(sample.sha256 for sample in job.train.keep),
        also_fitted=tuple(sorted(job.inherited.union(sample.sha256 for sample in held_out))),
        **figures,
    )
    for each in (losses := list(_losses(record))):
        warn(each)
    record = record.model_copy(update={"warnings": (*record.warnings, *losses)})
    return Result(record, base, start, edited, comparison, inherited)


def _change(job: Job, base: Model, start: Model, edited: Model) -> Change | None:
    """Where the job goes on from a run. A model that was loaded from one keeps its folder as its name."""
    parent = as_run(start.name) or run_around(start.name)
    if parent is None or parent.edited_fingerprint != start.fingerprint:
        return None
    forgets = [each for each in (*job.split.pictures, *job.train.samples) if each.domain in job.split.forget]
    shown = {each.sha256 for each in (*job.train.samples, *job.train.keep, *job.validation.samples)}
    return Change(parent, base, start, edited, shown, forgets)


def _losses(record: RunRecord) -> Iterator[str]:
    """The verdict's findings on accuracy, as warnings. Unlike the verdict, they may name a general set."""
    for each in next(own_evidence(record)).findings:
        if each.passed is False and each.question in ("accuracy", "retention"):
            yield f"{each.text.capitalize()}."
    for scores in record.general:
        if has_suffered(scores.before, scores.after):
            yield f"Accuracy suffered on {scores.data}: from {scores.before:.1f} to {scores.after:.1f}."


def _tell_of(comparison: Comparison) -> None:
    after, classes = comparison.after, comparison.split.classes
    share = (after.scores.commonest_answer or 0) / 100
    # With two classes, 70% is hardly more than half.
    if after.answers and share >= max(_ONE_LABEL_SHARE, 1.8 / len(classes)):
        note(
            f"The forgotten pictures fell on one label: {share:.0%} of them are now called "
            f"'{next(iter(after.scores.forget_answers))}'. Their median confidence is "
            f"{after.answers.confidence[comparison.is_forget].median():.0%}."
        )
    if after.model.add_ons:
        warn(
            "This edit is learned prompts, which fit in no ordinary checkpoint. "
            "There is no model/: give ovdu the run folder as MODEL."
        )
    if of_tiles := tiles_note(after.model):
        note(of_tiles)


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
        add_evidence(folder, result.inherited)
        if isinstance(edited, GatedModel):
            write_ledger(folder / LEDGER, edited)
            write_classifiers(folder / CLASSIFIER, edited.ledger)
        if with_checkpoint and not record.has_add_ons:
            with staged(folder / CHECKPOINT) as staging:
                checkpoint = save_checkpoint(staging, edited, own_dtype(edited))
                record = record.model_copy(update={"checkpoint": checkpoint})
                write_card(staging, record, edited, folder)
                copy_licence(staging, result.base, result.start)
        write_page(folder, result.comparison, record, evidence_of(record, folder, None))
        finish(folder, record)
