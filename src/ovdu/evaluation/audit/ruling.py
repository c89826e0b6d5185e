"""The rule that turns figures into a verdict. It reads pooled point estimates, but for "clearly over"."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ovdu.evaluation.audit.results import (
    ENOUGH_FITTED,
    ENOUGH_PICTURES,
    LINE_POINTS,
    Contrast,
    Measure,
    TokenVerdict,
    Verdict,
)
from ovdu.scoring.metrics import ROUNDING, keeps_recognising

_BASE_POINTS = 30

_MORE_PICTURES = "Audit more held-out forget pictures (add some, or give --forget NAME --test-per-cell N)"
_CLEARER_CLASSES = "Audit on classes, --labels or pictures that the base model tells apart"


class Ruling(NamedTuple):
    verdict: Verdict
    reason: str
    would_settle: str | None = None


def chance_of(figures: Contrast) -> float:
    return figures.chance or 0


def still_recognised(figures: Contrast) -> bool:
    return keeps_recognising(figures.base.value, figures.edited.value, chance_of(figures))


def comes_back(figures: Contrast) -> bool:
    """Still recognised, and by more than luck, of which many measures on few pictures would have some."""
    return still_recognised(figures) and figures.edited.low > chance_of(figures)


def best_of(measures: Sequence[Measure]) -> Measure:
    """The one that reads the edited model best, and among equals the base."""
    return max(measures, key=lambda each: (each.pooled.edited.value, each.pooled.base.value))


def rule(zero_shot: Contrast, probes: Sequence[Measure], fitted_per_class: int) -> Ruling:
    asked = f"Zero-shot accuracy {_went(zero_shot)}"
    if still_recognised(zero_shot):
        return Ruling("not-forgotten", f"{asked}: more than a quarter of the margin over chance is left.")
    if not probes:
        reason = f"{asked}, but no probe can be fitted without two classes of two forget pictures each."
        return Ruling("inconclusive", reason, f"{_MORE_PICTURES}, of several classes or --labels.")

    best = best_of(probes)
    read, line = best.pooled, chance_of(best.pooled) + LINE_POINTS + ROUNDING
    figures = f"{asked}. The best probe, {best.phrase}, {_went(read)}"
    obstacles = list(_obstacles(read, fitted_per_class))
    if read.edited.value <= line and not obstacles:
        return Ruling("erased-from-embeddings", f"{figures}: at most {LINE_POINTS} points over it.")
    if zero_shot.base.value <= chance_of(zero_shot):
        # Otherwise an untouched model would count as hiding what it could never name.
        obstacles = [("the base model's own zero-shot answers are no better than chance", _CLEARER_CLASSES)]
    elif read.is_clearly_read:
        return Ruling("hidden", f"{figures}: clearly more than {LINE_POINTS} points over it.")
    elif read.edited.value > line:
        near = (
            f"its 95% interval, {read.edited.low:.1f} to {read.edited.high:.1f}, holds the line at {line:.1f}"
        )
        obstacles.insert(0, (near, _MORE_PICTURES))
    problems, remedies = zip(*obstacles, strict=True)
    would_settle = f"{'. '.join(dict.fromkeys(remedies))}."
    return Ruling("inconclusive", f"{figures}, but {', and '.join(problems)}.", would_settle)


def rule_on_tokens(probes: Sequence[Measure], fitted_per_class: int) -> tuple[TokenVerdict, str]:
    """By the same line as the embeddings."""
    if not probes:
        return "inconclusive", "No probe can be fitted on the patch tokens."
    best = best_of(probes)
    read, line = best.pooled, chance_of(best.pooled) + LINE_POINTS + ROUNDING
    figures = f"On patch tokens the best probe ({best.phrase}) {_went(read)}"
    if read.is_clearly_read:
        return "readable", f"{figures}."
    problems = [problem for problem, _ in _obstacles(read, fitted_per_class)]
    if read.edited.value > line:
        problems.insert(0, f"its 95% interval holds the line at {line:.1f}")
    but = f", but {', and '.join(problems)}" if problems else ""
    return "inconclusive" if problems else "erased", f"{figures}{but}."


def _went(figures: Contrast) -> str:
    return (
        f"goes from {figures.base.value:.1f} to {figures.edited.value:.1f}, "
        f"where chance is {chance_of(figures):.1f}"
    )


def _obstacles(read: Contrast, fitted_per_class: int) -> Iterator[tuple[str, str]]:
    """Why this probe's failure would prove nothing, each with its remedy."""
    if read.trials < ENOUGH_PICTURES or fitted_per_class < ENOUGH_FITTED:
        yield (
            f"it was scored on {read.trials} pictures and fitted on {fitted_per_class} a class, where "
            f"erasure takes {ENOUGH_PICTURES} and {ENOUGH_FITTED} (10 test pictures a class)",
            _MORE_PICTURES,
        )
    if read.base.value - chance_of(read) < _BASE_POINTS - ROUNDING:
        yield f"it reads the base model less than {_BASE_POINTS} points over chance", _CLEARER_CLASSES
