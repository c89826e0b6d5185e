"""Carrying a job out: edit, measure, and fill the run folder."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from pydantic_core import PydanticSerializationError, to_jsonable_python
from torch import Tensor

from ovdu.commands.inheriting import Change
from ovdu.commands.job import Job
from ovdu.config import SplitSettings
from ovdu.data.builtin import held_out_pictures
from ovdu.data.catalogue import Sample
from ovdu.data.split import Split
from ovdu.domain.sorting import SortedPictures
from ovdu.errors import OvduError
from ovdu.evaluation.audit.subject import spread
from ovdu.evaluation.comparison import Comparison, score_general
from ovdu.evaluation.embedding import overview
from ovdu.evaluation.evidence import Evidence, today
from ovdu.evaluation.metrics import ErrorCount, has_suffered
from ovdu.evaluation.outcomes import Mistake, Outcomes, mistakes_in
from ovdu.files import staged
from ovdu.methods.gate.ledger import GatedModel, ledger_of
from ovdu.methods.gate.method import GateEdit
from ovdu.methods.training.selection import select
from ovdu.models.edit import Edit, write_edit
from ovdu.models.model import Model
from ovdu.progress import note, recorded_notes, recorded_warnings, warn, warn_of
from ovdu.runs.card import copy_licence, tiles_note, write_card
from ovdu.runs.checkpoint import own_dtype, save_checkpoint
from ovdu.runs.evidence import add_evidence, evidence_of, own_evidence
from ovdu.runs.folder import CHECKPOINT, CLASSIFIER, EDIT, LEDGER, finish, writing_to
from ovdu.runs.ledger_file import write_classifiers, write_ledger
from ovdu.runs.page import write_page
from ovdu.runs.record import Base, Coverage, EarlierGates, RunRecord, Side, library_versions
from ovdu.runs.run import as_run, run_around

_ONE_LABEL_SHARE = 0.7

Fields = dict[str, Any]
"""Some of a `RunRecord`'s."""

_MOST_TILED = 24
"""Of each domain: what the plain answer needs, and a few that pins may take."""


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
    sorted_by = {place.sorted_by for place in job.heap.labels.values()} if job.heap else set()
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


def with_affordable_test(job: Job, model: Model) -> Split:
    """A picture in tiles costs as much as a hundred plain ones, so by default only a few are scored.

    A heap's counts need all of its pictures.
    """
    split = job.split
    if not model.is_tiled or job.heap or job.settings.test_per_cell != SplitSettings().test_per_cell:
        return split
    domains = [sample.domain for sample in split.test]
    places = (torch.tensor([each == name for each in domains]).nonzero()[:, 0] for name in set(domains))
    test = [split.test[place] for place in sorted(torch.cat([spread(each, _MOST_TILED) for each in places]))]
    if len(test) < len(split.test):
        note(
            f"Scored {len(test)} of the {len(split.test)} test pictures, since this model cuts each into "
            "tiles. Give another --test-per-cell, or use ovdu check, to score more."
        )
    return split.testing_on(test)


def of_weights(base: Model, edited: Model) -> Fields:
    ledger = ledger_of(edited)
    grown = base.with_new_blocks(ledger.blocks)
    changed = (name for name in grown.weights if edited.digests[name] != grown.digests[name])
    return {
        "base": Base(
            name=base.name, revision=base.revision, library=base.library.name, fingerprint=base.fingerprint
        ),
        "versions": library_versions(base.library.name),
        "has_add_ons": bool(edited.add_ons),
        "changed_weights": sum(int((edited.weights[name] != grown.weights[name]).sum()) for name in changed),
        "edited_fingerprint": edited.fingerprint,
        "gates": ledger.records,
        "styles": ledger.records[-1].styles if ledger.gates else None,
        "blanks_regions": bool(ledger.region_weight) if ledger.gates else None,
        "talks": edited.readout.question is not None,
        "is_tiled": edited.is_tiled,
        "date": today(),
    }


def of_pictures(comparison: Comparison) -> Fields:
    split, is_forget = comparison.split, comparison.is_forget
    ordinary, lost = of_ordinary_pictures(comparison.before.model, comparison.after.model)
    return {
        "before": comparison.before.scores,
        "after": comparison.after.scores,
        "drift": comparison.drift,
        "split": split.record(),
        "confidently_wrong": len(comparison.misled) if split.classes else None,
        "ordinary": ordinary,
        "mistakes": (*mistakes_in(comparison.outcomes, split.test, is_forget), *lost),
    }


def of_ordinary_pictures(base: Model, edited: Model) -> tuple[dict[str, ErrorCount], tuple[Mistake, ...]]:
    """What gates do to the held-out built-in pictures, but for the kinds that they are meant to take."""
    gates = ledger_of(edited).records
    taken = {kind for gate in gates for kind in gate.takes_kinds}
    samples = [sample for sample in held_out_pictures() if sample.domain not in taken] if gates else []
    is_forget = torch.zeros(len(samples), dtype=torch.bool)
    mistakes = mistakes_in(
        Outcomes.of(base, edited, samples, overview(base)), samples, is_forget, built_in=True
    )
    sizes, lost = Counter(each.domain for each in samples), Counter(each.kind for each in mistakes)
    return {kind: ErrorCount(pictures=size, wrong=lost[kind]) for kind, size in sizes.items()}, mistakes


def no_better_than(
    blank: Mapping[Sample, Tensor], comparison: Comparison, measured: Fields, *, cross_validated: bool
) -> Fields:
    """Counts for pictures that the gate has been shown: by the tokens that it would blank had it not been.

    The weights count where they do worse, as they may on tiles or beside a pin.
    """
    samples, forget = list(blank), comparison.split.forget
    is_forget = torch.tensor([sample.domain in forget for sample in samples])
    shipped = Outcomes.as_served(comparison.before.model, comparison.after.model, samples, is_forget)
    found = shipped.or_worse(dict(enumerate(Outcomes.by_tokens(blank.values()).each)), is_forget)
    cosines = measured["drift"].model_dump(include={"forget_median_cosine", "retain_median_cosine"})
    drift = found.error_rates(is_forget).model_copy(update=cosines | {"cross_validated": cross_validated})
    built_in = (each for each in measured["mistakes"] if each.built_in)
    return {"drift": drift, "mistakes": (*mistakes_in(found, samples, is_forget), *built_in)}


def beside_earlier_gates(
    base: Model, start: Model, edited: Model, split: Split, heap: Sequence[Sample]
) -> tuple[Collection[Sample], EarlierGates | None]:
    """The pictures that count, and what `start` does to them all.

    A retained domain that it mostly forgets does not count, since that is no loss. Nor does any picture of a
    `heap` that it forgets, where nothing says which domain that is of.
    """
    samples = heap or split.test
    if start.fingerprint == base.fingerprint:
        return dict.fromkeys(samples), None
    is_forget = torch.tensor([sample.domain in split.forget for sample in samples])
    found = Outcomes.as_served(base, start, samples, is_forget)
    is_gone = found.wrong(is_forget) != is_forget
    members = {name: torch.tensor([each.domain == name for each in samples]) for name in split.domains}
    domains = tuple(name for name, own in members.items() if is_gone[own].float().mean() > 0.5)
    is_meant = is_gone if heap else torch.tensor([sample.domain in domains for sample in samples])
    counts = is_forget | ~is_meant
    if counts.equal(is_forget):  # nothing would be left to retain, which is a loss like any other
        counts = torch.ones_like(counts)
    were_gone = list(compress(samples, found.forgotten & ~counts))
    now = Outcomes.as_served(base, edited, were_gone, torch.ones(len(were_gone), dtype=torch.bool))
    if aside := [name for name in domains if name not in split.forget and not counts.all()]:
        note(f"Earlier gates already take {', '.join(aside)}, which is therefore not counted as lost.")
    earlier = EarlierGates(
        domains=domains,
        set_aside=int((~counts).sum()),
        released=int((~now.forgotten).sum()),
        forgotten=int((is_gone & is_forget).sum()),
        lost=int((is_gone & counts & ~is_forget).sum()),
    )
    return dict.fromkeys(compress(samples, counts)), earlier


def coverage_of(heap: SortedPictures, base: Model, edited: Model, set_aside: Collection[Sample]) -> Coverage:
    """Every picture that was handed in with a side, through the weights."""
    left_out = {sample.sha256 for sample in set_aside}
    samples = [sample for sample in heap.samples if heap.side(sample) and sample.sha256 not in left_out]
    is_forget = torch.tensor([heap.side(sample) > 0 for sample in samples])
    found = Outcomes.as_served(base, edited, samples, is_forget)
    is_wrong = found.wrong(is_forget)
    wrong = tuple(Side.of(samples[place].name, not is_forget[place]) for place in is_wrong.nonzero()[:, 0])
    warn_of(
        "Pictures that were handed in and are still on the wrong side, which ovdu amend can pin",
        [f"{each.path} ({'lost' if each.side == 'forget' else 'not forgotten'})" for each in wrong],
    )
    return Coverage(pictures=len(samples), wrong_side=wrong)
