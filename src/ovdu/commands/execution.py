"""Carrying out a job: edit the model, measure it against the original base, and fill the run folder."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import torch
from pydantic_core import PydanticSerializationError, to_jsonable_python
from torch import Tensor

from ovdu.commands.inheriting import Change
from ovdu.commands.job import Job
from ovdu.config import MethodSettings, SplitSettings
from ovdu.data.builtin import held_out_pictures
from ovdu.data.catalogue import Sample
from ovdu.data.split import Split
from ovdu.domain.classifier import Classifier
from ovdu.domain.sorting import SortedPictures
from ovdu.errors import OvduError
from ovdu.evaluation.comparison import Comparison, score_general
from ovdu.evaluation.embedding import overview
from ovdu.evaluation.evidence import LIMITS, Evidence, today
from ovdu.evaluation.metrics import ErrorCount, has_suffered
from ovdu.evaluation.outcomes import Mistake, Outcomes, mistakes_in
from ovdu.files import staged
from ovdu.methods.training.selection import select
from ovdu.models.edit import Edit, write_edit
from ovdu.models.model import Model
from ovdu.progress import note, recorded_notes, recorded_warnings, warn, warn_of
from ovdu.runs.card import copy_licence, tiles_note, write_card
from ovdu.runs.checkpoint import own_dtype, save_checkpoint
from ovdu.runs.evidence import add_evidence, advised_failures, evidence_of, own_evidence
from ovdu.runs.folder import CHECKPOINT, CLASSIFIER, EDIT, LEDGER, finish, writing_to
from ovdu.runs.ledger_file import write_classifiers, write_ledger
from ovdu.runs.page import write_page
from ovdu.runs.record import (
    Base,
    Coverage,
    EarlierEdits,
    EditedWeights,
    Measurements,
    PictureSide,
    Recipe,
    RunLog,
    RunRecord,
    TrainedTakedown,
    library_versions,
)

_ONE_LABEL_SHARE = 0.7
"""If this share of the forgotten pictures gets the same label, the user is told."""
_MOST_TILED = 24
"""Test pictures of each domain for a model with tiles: enough for a verdict, with a few to spare for pins."""


@dataclass(frozen=True)
class Result:
    record: RunRecord
    base: Model
    start: Model
    edited: Model
    comparison: Comparison | None
    inherited: Sequence[Evidence] = ()
    """The evidence that carries over from the run that this one was made from."""
    classifier: Classifier | None = None
    """That of a trained edit. Each gate keeps its own in the ledger."""


def execute(job: Job, base: Model, start: Model) -> Result:
    """The method edits `start`, which is `base` with every earlier edit. All figures are against `base`."""
    started, settings = time.perf_counter(), job.method_settings_for(start)
    with recorded_warnings() as warnings, recorded_notes() as notes:
        if job.settings.select:
            settings, edit = select(job.method, start, job.train, job.validation, settings, job.search)
        else:
            edit = job.method(start, job.train, job.validation, settings)
        edited, edited_at = edit.apply(start), time.perf_counter()
        recipe = _recipe(job, settings, edit, edited)

        split, is_cross_validated = with_affordable_test(job, edited), job.train.takedown.covers_all
        judged = job.train.samples if is_cross_validated else split.test
        counted, earlier = _beside_earlier_edits(base, start, edited, job, judged)
        test = split.testing_on(each for each in split.test if each in counted)
        comparison = Comparison.of(base, edited, test, job.settings.templates)
        forecast = {each: edit.held_out[each] for each in counted} if is_cross_validated else {}
        measurements = measure(comparison, recipe, forecast, cross_validated=is_cross_validated)
        coverage = None
        if job.sorted_pictures and is_cross_validated:
            coverage = _coverage(job.sorted_pictures, base, edited, set(judged) - set(counted))
        general = tuple(score_general(each, base, edited, job.settings.templates) for each in job.general)
        inherited: list[Evidence] = []
        changed_sides: tuple[PictureSide, ...] = ()
        if change := _change(job, base, start, edited):
            general += tuple(each for each in change.general() if each.data not in job.settings.general)
            sides = {sample: sample.domain in split.forget for sample in (*split.test, *judged)}
            inherited, changed_sides = change.inherit(sides)
        _comment_on(comparison)
    fitted_before = job.parent.fitted_pictures if job.parent else set()
    log = RunLog(
        general=general,
        coverage=coverage,
        earlier=earlier,
        changed_sides=changed_sides,
        also_fitted=tuple(sorted(fitted_before.union(each.sha256 for each in judged if is_cross_validated))),
        warnings=tuple(dict.fromkeys((*base.warnings, *job.warnings, *warnings))),
        notes=(*job.notes, *notes),
        seconds={"edit": edited_at - started, "scoring": time.perf_counter() - edited_at},
    )
    record = RunRecord.of(recipe, describe_weights(base, edited, recipe), measurements, log)
    for failure in (failures := list(_failures(record))):
        warn(failure)
    record = record.model_copy(update={"warnings": (*record.warnings, *failures)})
    return Result(record, base, start, edited, comparison, inherited, edit.classifier)


def save(result: Result, folder: Path, *, with_checkpoint: bool) -> None:
    """Fill and finish a folder that `claimed` holds."""
    record, edited = result.record, result.edited
    with writing_to(folder):
        write_edit(folder / EDIT, result.base, edited, edited.added_blocks, reversible=with_checkpoint)
        add_evidence(folder, result.inherited)
        if edited.gates:
            write_ledger(folder / LEDGER, edited)
        write_classifiers(
            folder / CLASSIFIER, [each.name for each in record.takedowns], edited, result.classifier
        )
        if with_checkpoint and not record.has_add_ons:
            with staged(folder / CHECKPOINT) as staging:
                checkpoint = save_checkpoint(staging, edited, own_dtype(edited))
                record = record.model_copy(update={"checkpoint": checkpoint})
                write_card(staging, record, edited, folder)
                copy_licence(staging, result.base, result.start)
        write_page(folder, result.comparison, record, evidence_of(record, folder, None))
        finish(folder, record)


def _recipe(job: Job, settings: MethodSettings, edit: Edit, edited: Model) -> Recipe:
    try:
        diagnostics = to_jsonable_python(dict(edit.diagnostics), inf_nan_mode="null")
    except PydanticSerializationError as error:
        raise OvduError(
            f"The diagnostics of {job.method.name} must be plain JSON values: {error}."
        ) from error
    if job.train.takedown.covers_all and not edit.held_out.keys() >= set(job.train.samples):
        raise OvduError(f"{job.method.name} cross-validates, so Edit.held_out must have every picture.")
    train, gates, trained = job.train, edited.gates, job.parent.trained if job.parent else ()
    if settings.trains:
        takedown = TrainedTakedown(
            name=train.takedown.name or "+".join(train.forget),
            describe=train.takedown.describe,
            styles=edit.styles,
            takes_kinds=edit.takes_kinds,
        )
        trained = (*trained, takedown)
    sorted_by = (
        {each.sorted_by for each in job.sorted_pictures.labels.values()} if job.sorted_pictures else ()
    )
    return Recipe(
        data=job.source,
        settings=job.settings,
        method_settings=settings.model_dump(mode="json"),
        method_sha256=job.method.source_sha256,
        method_version=settings.version,
        seen_classes=job.split.seen,
        kept_pictures=tuple(sample.sha256 for sample in train.keep),
        by_words="words" in sorted_by and "user" not in sorted_by,
        data_notes=job.notes,
        diagnostics=diagnostics,
        advice={side: advice for side in LIMITS if (advice := settings.advice(side))},
        measured_gate=gates[-1].name if gates else None,
        trained=trained,
    )


def describe_weights(base: Model, edited: Model, recipe: Recipe) -> EditedWeights:
    grown, takedowns = base.with_new_blocks(edited.added_blocks), edited.gates or recipe.trained
    changed = (name for name in grown.weights if edited.digests[name] != grown.digests[name])
    library = base.library.name
    return EditedWeights(
        base=Base(name=base.name, revision=base.revision, library=library, fingerprint=base.fingerprint),
        versions=library_versions(library),
        date=today(),
        edited_fingerprint=edited.fingerprint,
        changed_weights=sum(int((edited.weights[name] != grown.weights[name]).sum()) for name in changed),
        has_add_ons=bool(edited.add_ons),
        gates=edited.gates,
        styles=takedowns[-1].styles if takedowns else None,
        blanks_regions=edited.blanks_regions,
        talks=edited.readout.question is not None,
        is_tiled=edited.is_tiled,
    )


def measure(
    comparison: Comparison, recipe: Recipe, forecast: Mapping[Sample, Tensor], *, cross_validated: bool
) -> Measurements:
    """The figures of the test pictures, and of the held-out built-in ones.

    Pictures that the edit was fitted to would flatter it. For those, `forecast` has the tokens that would be
    erased without that fit, as in `Edit.held_out`, and each counts by the worse of that and the weights.
    """
    base, edited, split = comparison.before.model, comparison.after.model, comparison.split
    samples = list(forecast or split.test)
    is_forget = torch.tensor([sample.domain in split.forget for sample in samples])
    outcomes, rates = comparison.outcomes, comparison.drift
    if forecast:
        expected = dict(enumerate(Outcomes.by_tokens(forecast.values()).each))
        outcomes = Outcomes.as_served(base, edited, samples, is_forget).or_worse(expected, is_forget)
        cosines = rates.model_dump(include={"forget_median_cosine", "retain_median_cosine"})
        rates = outcomes.error_rates(is_forget).model_copy(
            update=cosines | {"cross_validated": cross_validated}
        )
    built_in, lost = measure_built_in(base, edited, recipe)
    return Measurements(
        split=split.record(),
        before=comparison.before.scores,
        after=comparison.after.scores,
        drift=rates,
        confidently_wrong=len(comparison.misled) if split.classes else None,
        ordinary=built_in,
        mistakes=(*mistakes_in(outcomes, samples, is_forget), *lost),
    )


def measure_built_in(
    base: Model, edited: Model, recipe: Recipe
) -> tuple[dict[str, ErrorCount], tuple[Mistake, ...]]:
    """Count the lost pictures of each built-in kind that no takedown of the model is meant to take.

    Nothing is scored unless some takedown has said which kinds belong to its domain.
    """
    declared = [each.takes_kinds for each in recipe.trained if each.takes_kinds is not None]
    declared += [gate.takes_kinds for gate in edited.gates]
    taken = {kind for kinds in declared for kind in kinds}
    samples = [sample for sample in held_out_pictures() if sample.domain not in taken] if declared else []
    outcomes = Outcomes.of(base, edited, samples, overview(base))
    mistakes = mistakes_in(outcomes, samples, torch.zeros(len(samples), dtype=torch.bool), built_in=True)
    sizes, lost = Counter(each.domain for each in samples), Counter(each.kind for each in mistakes)
    return {kind: ErrorCount(pictures=size, wrong=lost[kind]) for kind, size in sizes.items()}, mistakes


def with_affordable_test(job: Job, model: Model) -> Split:
    """A picture in tiles costs as much as a hundred plain ones, so by default only a few are scored."""
    split, is_default = job.split, job.settings.test_per_cell == SplitSettings().test_per_cell
    if not (model.is_tiled and is_default) or job.train.takedown.covers_all:
        return split
    chosen: set[Sample] = set()
    for domain in split.domains:  # evenly spaced, because a domain's pictures are in order of class
        own = [sample for sample in split.test if sample.domain == domain]
        rows = torch.linspace(0, len(own) - 1, min(len(own), _MOST_TILED)).round().long()
        chosen.update(own[row] for row in rows)
    test = [sample for sample in split.test if sample in chosen]
    if len(test) < len(split.test):
        note(
            f"Scored {len(test)} of the {len(split.test)} test pictures, since this model cuts each into "
            "tiles. Give another --test-per-cell, or use ovdu check, to score more."
        )
    return split.testing_on(test)


def _beside_earlier_edits(
    base: Model, start: Model, edited: Model, job: Job, samples: Sequence[Sample]
) -> tuple[Collection[Sample], EarlierEdits | None]:
    """Return the `samples` that count in the figures, and what `start` already did to them.

    A domain to retain that `start` mostly forgets was taken down on purpose, so it does not count as lost.
    Pictures that were sorted by words have no domains, so each one that `start` forgets is set aside.
    """
    if start.fingerprint == base.fingerprint:
        return dict.fromkeys(samples), None
    split = job.split
    is_forget = torch.tensor([sample.domain in split.forget for sample in samples])
    before = Outcomes.as_served(base, start, samples, is_forget)
    is_gone = before.wrong(is_forget) != is_forget
    members = {name: torch.tensor([each.domain == name for each in samples]) for name in split.domains}
    domains = tuple(name for name, own in members.items() if is_gone[own].float().mean() > 0.5)
    is_meant = is_gone if job.sorted_pictures else torch.tensor([each.domain in domains for each in samples])
    counts = is_forget | ~is_meant
    if counts.equal(is_forget):  # nothing would be left to retain, which is a loss like any other
        counts = torch.ones_like(counts)
    set_aside = list(compress(samples, before.forgotten & ~counts))
    after = Outcomes.as_served(base, edited, set_aside, torch.ones(len(set_aside), dtype=torch.bool))
    if names := [name for name in domains if name not in split.forget and not counts.all()]:
        note(f"Earlier edits already take {', '.join(names)}, which is therefore not counted as lost.")
    earlier = EarlierEdits(
        domains=domains,
        set_aside=int((~counts).sum()),
        released=int((~after.forgotten).sum()),
        forgotten=int((is_gone & is_forget).sum()),
        lost=int((is_gone & counts & ~is_forget).sum()),
    )
    return dict.fromkeys(compress(samples, counts)), earlier


def _coverage(
    pictures: SortedPictures, base: Model, edited: Model, set_aside: Collection[Sample]
) -> Coverage:
    """Run every picture that was sorted to a side through the weights, and list those on the wrong one."""
    left_out = {sample.sha256 for sample in set_aside}
    samples = [each for each in pictures.samples if pictures.side(each) and each.sha256 not in left_out]
    is_forget = torch.tensor([pictures.side(sample) > 0 for sample in samples])
    is_wrong = Outcomes.as_served(base, edited, samples, is_forget).wrong(is_forget)
    wrong = tuple(PictureSide.of(samples[row].name, not is_forget[row]) for row in is_wrong.nonzero()[:, 0])
    warn_of(
        "Pictures that were handed in and are still on the wrong side, which ovdu amend can pin",
        [f"{each.path} ({'lost' if each.side == 'forget' else 'not forgotten'})" for each in wrong],
    )
    return Coverage(pictures=len(samples), wrong_side=wrong)


def _change(job: Job, base: Model, start: Model, edited: Model) -> Change | None:
    """None unless the job goes on from the exact weights of a run."""
    if job.parent is None or job.parent.edited_fingerprint != start.fingerprint:
        return None
    forgets = [each for each in (*job.split.pictures, *job.train.samples) if each.domain in job.split.forget]
    shown = {each.sha256 for each in (*job.train.samples, *job.train.keep, *job.validation.samples)}
    return Change(job.parent, base, start, edited, shown, forgets)


def _failures(record: RunRecord) -> Iterator[str]:
    """Warnings of lost accuracy, and the method's advice. Unlike the verdict, they may name a general set."""
    test = next(own_evidence(record))
    advised = advised_failures(record, test)
    for each in test.findings:
        if (
            each.passed is False
            and each.question in ("accuracy", "retention")
            and each not in advised.values()
        ):
            yield f"{each.text.capitalize()}."
    for side, finding in advised.items():
        yield f"{finding.text.capitalize()}. {record.advice[side]}"
    for scores in record.general:
        if has_suffered(scores.before, scores.after):
            yield f"Accuracy suffered on {scores.data}: from {scores.before:.1f} to {scores.after:.1f}."


def _comment_on(comparison: Comparison) -> None:
    """Tell the user what is unusual about an edit, although it is no failure."""
    after, classes = comparison.after, comparison.split.classes
    share = (after.scores.commonest_answer or 0) / 100
    # With two classes, 70% is hardly more than chance.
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
    if about_tiles := tiles_note(after.model):
        note(about_tiles)
