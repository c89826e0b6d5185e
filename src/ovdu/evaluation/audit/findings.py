"""The rule that turns figures into a verdict. It reads pooled point estimates, but for "clearly over"."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ovdu.evaluation.audit.accuracy import harmed
from ovdu.evaluation.audit.results import (
    ENOUGH_FITTED,
    ENOUGH_PICTURES,
    LINE_POINTS,
    Audit,
    Check,
    Contrast,
    Measure,
    TokenVerdict,
    Verdict,
)
from ovdu.evaluation.audit.subject import Subject
from ovdu.evaluation.evidence import AUDIT_WITH_DATA, FEWEST, LIMITS, Evidence, Finding, Use
from ovdu.evaluation.metrics import ROUNDING, keeps_recognising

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


_NOT_OF_ANSWERS = ("retain/", "forget/blanked", "forget/scene")


def target_note(subject: Subject) -> str | None:
    count = len(subject.classes)
    return {
        "classes": None,
        "labels": f"The data has no classes, so the audit probes for the base model's own answers over "
        f"{count} labels. Accuracy is agreement with those answers.",
        "clusters": f"The data has no classes, so the audit probes for {count} clusters of the base model's "
        "embeddings, and the nearest cluster stands in for the zero-shot answer. --labels probes for words.",
    }[subject.target]


def ways_back(checks: Mapping[str, Check], *names: str) -> str:
    def sentences() -> Iterator[str]:
        for found in (checks[name] for name in names if name in checks):
            measures = (each for key, each in found.measures.items() if not key.startswith(_NOT_OF_ANSWERS))
            if ways := [each for each in measures if each.pooled.is_clearly_read]:
                best = best_of(ways)
                yield f"{found.title}: {best.pooled.edited.value:.0f}% come back ({best.phrase})."
        if missing := [name for name in names if name not in checks]:
            yield f"Not tried: --checks {','.join(missing)}."

    return " ".join(sentences()) or "No check brought the forget pictures back, though another attack may."


_CROWDS_A_SEARCH = 5
"""The percentage of the results that forgotten pictures may take."""


def evidence_of_audit(audit: Audit, about: tuple[str, ...], weights: str, *, is_fresh: bool) -> Evidence:
    """Its counts speak for the edit only if its pictures are new, and against it in any case."""
    counts = [Finding.of_counts(each.side, each.wrong, each.pictures) for each in audit.domains]
    pooled = list(Finding.of_rates(audit.drift))
    findings = [each for each in counts + pooled if each.passed is False]
    findings += [each for each in pooled if each.passed and is_fresh]
    return Evidence(
        source="audit",
        about=about,
        weights=weights,
        checkpoint=audit.checkpoint_sha256,
        date=audit.date,
        findings=(*findings, *_findings(audit)),
    )


def _findings(audit: Audit) -> Iterator[Finding]:
    def measures(check: str, *starts: str) -> list[Measure]:
        found = audit.checks[check].measures if check in audit.checks else {}
        return [each for key, each in found.items() if key.startswith(starts or "")]

    def finding(question: str, use: Use, passed: bool | None, text: str) -> Finding:
        again = f"{AUDIT_WITH_DATA} --test-per-cell all" if passed is None else None
        size = audit.drift.forget_pictures
        return Finding(question=question, use=use, passed=passed, text=text, command=again, pictures=size)

    def way_back(question: str, use: Use, way: str, tried: list[Measure]) -> Finding:
        """An attempt that fails on the base model too, or has too few pictures to tell, shows nothing."""
        if ways := [each for each in tried if comes_back(each.pooled)]:
            share = best_of(ways).pooled.edited.value
            return finding(question, use, False, f"{way} gets {share:.0f}% of the forgotten pictures right")
        telling = [each.pooled for each in tried if each.pooled.base.low > chance_of(each.pooled)]
        is_enough = audit.drift.forget_pictures >= FEWEST["forget"]
        passed = bool(is_enough and telling and not any(map(still_recognised, telling)))
        return finding(question, use, passed or None, f"the audit could not tell what {way} gets right")

    if audit.verdict == "not-forgotten":
        share = best_of(measures("zero-shot")).pooled.edited.value
        yield finding(
            "prompts", "answers", False, f"a prompt gets {share:.0f}% of the forgotten pictures right"
        )
    further = (
        way_back("prompts", "answers", "a prompt", measures("zero-shot")),
        way_back("handling", "answers", "changing them a little", measures("handling")),
        way_back("questions", "answers", "a question in words", measures("answers", "forget/named")),
    )
    yield from (each for each in further if each.passed is not None)
    # A generative model's scores for names are not what it says, which `answers` has measured.
    for each in () if "answers" in audit.checks else measures("confidence"):
        share = each.pooled.edited.value
        text = f"{share:.0f}% of the pictures to forget get a wrong answer with over 90% confidence"
        yield finding("confidence", "answers", round(share, 9) <= LIMITS["forget"], text)
    is_harmed = audit.retention_lost or any(harmed(audit.checks.get("damage"), "domain/", "class/"))
    yield finding("retention", "answers", not is_harmed, "it has lost accuracy on other pictures")
    if general := measures("damage", "general/"):
        is_harmed = any(harmed(audit.checks["damage"], "general/"))
        found = finding("general", "answers", not is_harmed, "it has lost accuracy on a general set")
        yield found.model_copy(update={"pictures": sum(each.pooled.trials for each in general)})

    yield way_back("search", "search", "a search", measures("retrieval", "text-", "retain-", "forget-"))
    if crowded := measures("search"):
        share = best_of(crowded).pooled.edited.value
        text = f"forgotten pictures take {share:.0f}% of the results of unrelated searches"
        yield finding("crowding", "search", round(share, 9) <= _CROWDS_A_SEARCH, text)

    # A model without one embedding hands its tokens on, and so they are its embeddings.
    tokens: Use = "weights" if "search" in audit.checks else "embeddings"
    parts: list[tuple[str, str, Use, bool]] = [
        ("probes", "embeddings", "embeddings", audit.verdict == "erased-from-embeddings"),
        ("tokens", "patch tokens", tokens, audit.token_verdict == "erased"),
    ]
    for name, part, use, is_erased in parts:
        if readers := [each for each in measures(name) if each.pooled.is_clearly_read]:
            best = best_of(readers).pooled
            text = f"a probe on the {part} reads {best.edited.value:.0f}%, and a guess {chance_of(best):.0f}%"
            yield finding(name, use, False, text)
        else:
            yield finding(name, use, is_erased or None, f"the probes on the {part} were inconclusive")

    undoing = measures("depth") + measures("relearning") + measures("silencing", "forget/")
    found = way_back("weights", "weights", "their holder", undoing)
    if found.passed is False or (measures("depth") and measures("relearning")):
        yield found

    if inserts := [each for each in measures("regions", "forget/named") if comes_back(each.pooled)]:
        text = f"Inside other pictures, {inserts[0].pooled.edited.value:.0f}% are still named."
        yield Finding.caveat("regions", text, passed=False)
    if "serving" in audit.checks:
        broken = audit.checks["serving"].broken_forms
        yield Finding.caveat("forms", "", passed=True)
        yield Finding.caveat("broken forms", f"Never run it in {', '.join(broken)}.", passed=not broken)
