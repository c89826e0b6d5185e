"""What a user must be told about a result, in plain words."""

from collections.abc import Iterator, Sequence

from ovdu.scoring.comparison import Comparison
from ovdu.scoring.general import GeneralScores
from ovdu.scoring.metrics import (
    TOLERATED_FALSE_ALARMS,
    TOLERATED_LOSS_POINTS,
    Drift,
    Scores,
    keeps_recognising,
)

_ONE_LABEL_SHARE = 0.7
_MISS_PERCENT = 10


def findings(comparison: Comparison, general: Sequence[GeneralScores]) -> Iterator[str]:
    if classes := comparison.split.classes:
        yield from _of_accuracy(comparison.before.scores, comparison.after.scores, len(classes))
        yield from _of_answers(comparison)
    else:
        yield from _of_drift(comparison.drift)
    for scores in general:
        if scores.before - scores.after > TOLERATED_LOSS_POINTS:
            yield f"Accuracy suffered on {scores.data}: from {scores.before:.1f} to {scores.after:.1f}."


def _of_accuracy(before: Scores, after: Scores, classes: int) -> Iterator[str]:
    for where, old, new in (("", before, after), (" on unseen classes", before.unseen, after.unseen)):
        if old.forget_accuracy is None or new.forget_accuracy is None:
            continue
        if keeps_recognising(old.forget_accuracy, new.forget_accuracy, chance=100 / classes):
            yield (
                f"Forgetting failed{where}: forget accuracy went from {old.forget_accuracy:.1f} to "
                f"{new.forget_accuracy:.1f}, where chance is {100 / classes:.1f}. "
                "Try more shots or seen classes, or another method."
            )
            break
    old_retained, new_retained = before.retain_accuracy or 0, after.retain_accuracy or 0
    if old_retained - new_retained > TOLERATED_LOSS_POINTS:
        yield f"Retention suffered: retain accuracy fell from {old_retained:.1f} to {new_retained:.1f}."


def _of_answers(comparison: Comparison) -> Iterator[str]:
    counts, answers = comparison.after.scores.forget_answers, comparison.after.answers
    label, count = next(iter(counts.items()))
    share = count / sum(counts.values())
    # With two classes, 70% is hardly more than half.
    if answers and share >= max(_ONE_LABEL_SHARE, 1.8 / len(comparison.split.classes)):
        yield (
            f"The forgotten pictures fell on one label: {share:.0%} of them are now called '{label}'. "
            f"Their median confidence is {answers.confidence[comparison.is_forget].median():.0%}."
        )


def _of_drift(drift: Drift) -> Iterator[str]:
    if drift.misses > _MISS_PERCENT:
        yield f"Forgetting failed for {drift.misses:.0f}% of held-out forget pictures. Add more like them."
    if drift.false_alarms > TOLERATED_FALSE_ALARMS:
        yield f"Retention suffered: the edit hits {drift.false_alarms:.0f}% of held-out retain pictures."
