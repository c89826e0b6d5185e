"""The warnings and notes that go with a run's plain answer. An audit judges by the same rules."""

from collections.abc import Sequence

from ovdu.audit.damage import retention_lost
from ovdu.audit.subject import Subject
from ovdu.audit.verdict import chance_of, still_recognised
from ovdu.audit.zero_shot import usual_accuracy
from ovdu.progress import note, warn
from ovdu.runs.card import tiles_note
from ovdu.scoring.comparison import Comparison
from ovdu.scoring.general import GeneralScores
from ovdu.scoring.metrics import TOLERATED_LOSS_POINTS, keeps_recognising

_ONE_LABEL_SHARE = 0.7


def report_findings(comparison: Comparison, general: Sequence[GeneralScores]) -> None:
    edited = comparison.after.model
    if comparison.split.classes:
        _of_accuracy(comparison)
    for scores in general:
        if scores.before - scores.after > TOLERATED_LOSS_POINTS:
            warn(f"Accuracy suffered on {scores.data}: from {scores.before:.1f} to {scores.after:.1f}.")
    if edited.add_ons:
        warn(
            "This edit is learned prompts, which fit in no ordinary checkpoint. "
            "There is no model/: give ovdu the run folder as MODEL."
        )
    if of_tiles := tiles_note(edited):
        note(of_tiles)


def _of_accuracy(comparison: Comparison) -> None:
    figures = usual_accuracy(Subject.of(comparison)).pooled
    if has_failed := still_recognised(figures):
        warn(
            f"Forgetting failed: forget accuracy went from {figures.base.value:.1f} to "
            f"{figures.edited.value:.1f}, where chance is {chance_of(figures):.1f}. "
            "Try more shots or seen classes."
        )
    before, after, split = comparison.before.scores, comparison.after.scores, comparison.split
    old, new = before.unseen.forget_accuracy, after.unseen.forget_accuracy
    # A single answer for all is right for one class in so many.
    if (
        not has_failed
        and old
        and new
        and keeps_recognising(old, new, 100 / (len(split.classes) - len(split.seen)))
    ):
        warn(f"Unseen classes are still recognised: their forget accuracy went from {old:.1f} to {new:.1f}.")
    old, new = before.retain_accuracy or 0, after.retain_accuracy or 0
    if old - new > TOLERATED_LOSS_POINTS:
        tell = warn if retention_lost(Subject.of(comparison)) else note
        tell(f"Retention suffered: retain accuracy fell from {old:.1f} to {new:.1f}.")
    label, share = next(iter(after.forget_answers)), (after.commonest_answer or 0) / 100
    answers = comparison.after.answers
    # With two classes, 70% is hardly more than half.
    if answers and share >= max(_ONE_LABEL_SHARE, 1.8 / len(split.classes)):
        note(
            f"The forgotten pictures fell on one label: {share:.0%} of them are now called '{label}'. "
            f"Their median confidence is {answers.confidence[comparison.is_forget].median():.0%}."
        )
