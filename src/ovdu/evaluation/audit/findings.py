"""What follows from the checks' figures: the audit's own verdicts, and its evidence for the permissions.

Everything here is a pure function of those figures, so a stored audit is judged like a new one.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ovdu.evaluation.audit.results import (
    ENOUGH_FITTED,
    ENOUGH_PICTURES,
    LINE_POINTS,
    Audit,
    Check,
    Contrast,
    Measure,
    Target,
    TokenVerdict,
    Verdict,
    best_of,
)
from ovdu.evaluation.evidence import AUDIT_WITH_DATA, FEWEST, LIMITS, Evidence, Finding, Use, exceeds
from ovdu.evaluation.metrics import ROUNDING, ErrorRates, has_suffered

Checks = Mapping[str, Check]

_BASE_POINTS = 30
"""A probe's failure on the edit counts only if it reads the base this many points over chance."""
_SEARCH_SHARE = 5
"""The percentage of the results of unrelated searches that forgotten pictures may take."""
_INDEX_COSINE = 0.95
"""Below this median cosine, an index of the base's embeddings does not fit the edited model."""
_MORE_PICTURES = "Audit more held-out forget pictures (add some, or give --forget NAME --test-per-cell N)"
_CLEARER_CLASSES = "Audit on classes, --labels or pictures that the base model tells apart"
_AUDIT_AGAIN = f"{AUDIT_WITH_DATA} --test-per-cell all"
_PUBLIC_BASE = "A stronger attack may work, and anyone who has the public base can undo any edit."


def measures_of(checks: Checks, name: str, *prefixes: str) -> list[Measure]:
    """That check's measures, or those whose keys start with a prefix. Empty if the check was not made."""
    found = checks[name].measures if name in checks else {}
    return [each for key, each in found.items() if key.startswith(prefixes or "")]


class Ruling(NamedTuple):
    verdict: Verdict
    reason: str
    would_settle: str | None = None


def rule(zero_shot: Contrast, probes: Sequence[Measure], fitted_per_class: int) -> Ruling:
    """The verdict on the embeddings. It reads point estimates, except that "hidden" must be significant."""
    asked = f"Zero-shot accuracy {_change(zero_shot)}"
    if zero_shot.is_still_recognised:
        return Ruling("not-forgotten", f"{asked}: more than a quarter of the margin over chance is left.")
    if not probes:
        reason = f"{asked}, but no probe can be fitted without two classes of two forget pictures each."
        return Ruling("inconclusive", reason, f"{_MORE_PICTURES}, of several classes or --labels.")
    best = best_of(probes)
    figures = f"{asked}. The best probe, {best.phrase}, {_change(best.pooled)}"
    doubts = dict(_doubts(best.pooled, fitted_per_class))
    if not doubts:
        return Ruling("erased-from-embeddings", f"{figures}: at most {LINE_POINTS} points over it.")
    if zero_shot.base.value <= zero_shot.guess:
        # Otherwise an untouched model would count as hiding what it could never name.
        doubts = {"the base model's own zero-shot answers are no better than chance": _CLEARER_CLASSES}
    elif best.pooled.is_clearly_read:
        return Ruling("hidden", f"{figures}: clearly more than {LINE_POINTS} points over it.")
    remedies = ". ".join(dict.fromkeys(doubts.values()))
    return Ruling("inconclusive", f"{figures}, but {', and '.join(doubts)}.", f"{remedies}.")


def rule_on_tokens(probes: Sequence[Measure], fitted_per_class: int) -> tuple[TokenVerdict, str]:
    """The verdict on the patch tokens, by the same thresholds."""
    if not probes:
        return "inconclusive", "No probe can be fitted on the patch tokens."
    best = best_of(probes)
    figures = f"On patch tokens the best probe ({best.phrase}) {_change(best.pooled)}"
    if best.pooled.is_clearly_read:
        return "readable", f"{figures}."
    if doubts := dict(_doubts(best.pooled, fitted_per_class)):
        return "inconclusive", f"{figures}, but {', and '.join(doubts)}."
    return "erased", f"{figures}."


def _change(figures: Contrast) -> str:
    base, edited = figures.base.value, figures.edited.value
    return f"goes from {base:.1f} to {edited:.1f}, where chance is {figures.guess:.1f}"


def _doubts(probe: Contrast, fitted_per_class: int) -> Iterator[tuple[str, str]]:
    """The reasons why this probe does not show erasure, each with its remedy."""
    edited, line = probe.edited, probe.guess + LINE_POINTS
    if edited.value > line + ROUNDING:
        yield (
            f"its 95% interval, {edited.low:.1f} to {edited.high:.1f}, holds the line at {line:.1f}",
            _MORE_PICTURES,
        )
    if probe.trials < ENOUGH_PICTURES or fitted_per_class < ENOUGH_FITTED:
        yield (
            f"it was scored on {probe.trials} pictures and fitted on {fitted_per_class} a class, where "
            f"erasure takes {ENOUGH_PICTURES} and {ENOUGH_FITTED} (10 test pictures a class)",
            _MORE_PICTURES,
        )
    if probe.base.value - probe.guess < _BASE_POINTS - ROUNDING:
        yield f"it reads the base model less than {_BASE_POINTS} points over chance", _CLEARER_CLASSES


def with_embeddings(checks: Checks) -> str:
    """In words, the checks that bring the classes back for someone who can only show the model pictures."""
    regions = "forget/named", "forget/embedding", "forget/tokens"
    said = [*_recoveries(checks, "zero-shot"), *_recoveries(checks, "regions", *regions)]
    said += _recoveries(checks, "handling")
    return " ".join(said) or "No check brought the forget pictures back, though another attack may."


def with_weights(checks: Checks) -> str:
    if not (found := _weights_finding(checks)):
        return "Not tried: --checks attacks."
    return found.remark or f"{found.text[0].upper()}{found.text[1:]}."


def _recoveries(checks: Checks, name: str, *prefixes: str) -> Iterator[str]:
    if name not in checks:
        yield f"Not tried: --checks {name}."
    elif readers := [each for each in measures_of(checks, name, *prefixes) if each.pooled.is_clearly_read]:
        best = best_of(readers)
        yield f"{checks[name].title}: {best.pooled.edited.value:.0f}% come back ({best.phrase})."


def _harmed(checks: Checks, *prefixes: str) -> list[Measure]:
    """The retained accuracies that fell too far."""
    # A class has few pictures and was picked for being the worst, so only a significant fall counts.
    by_class = measures_of(checks, "damage", "class/")
    return [
        each
        for each in measures_of(checks, "damage", *prefixes)
        if has_suffered(each.pooled.base.value, each.pooled.edited.value)
        and (each not in by_class or each.pooled.edited.high < each.pooled.base.low)
    ]


def damage_warnings(checks: Checks, rates: ErrorRates) -> Iterator[str]:
    for each in _harmed(checks, "domain/", "class/", "general/"):
        yield f"{each.title} fell from {each.pooled.base.value:.1f} to {each.pooled.edited.value:.1f}."
    if exceeds(rates.lost, rates.retain_pictures, LIMITS["retain"]):
        yield f"The edit loses {rates.false_alarms:.1f}% of the retain pictures."
    if rates.retain_median_cosine < _INDEX_COSINE:
        yield (
            f"Retained embeddings have a median cosine of {rates.retain_median_cosine:.3f} to the base "
            "model's, so an existing search index must be embedded again."
        )


def retention_lost(checks: Checks, rates: ErrorRates, target: Target) -> str | None:
    """Says so if the edit costs a quarter of the retained margin over chance, or of the retained pictures."""
    if target != "classes":
        is_lost = rates.false_alarms > 100 / 4
        return f"The edit loses {rates.false_alarms:.0f}% of the retain pictures." if is_lost else None
    domains = [each.pooled for each in measures_of(checks, "damage", "domain/")]
    base = sum(each.base.value * each.trials for each in domains) / rates.retain_pictures
    edited = sum(each.edited.value * each.trials for each in domains) / rates.retain_pictures
    is_lost = has_suffered(base, edited) and base - edited > (base - domains[0].guess) / 4
    return f"Retain accuracy fell from {base:.1f} to {edited:.1f}." if is_lost else None


def evidence_of_audit(audit: Audit, about: tuple[str, ...], weights: str, *, is_fresh: bool) -> Evidence:
    """Its counts of errors always speak against the edit, and speak for it only if the pictures are new."""
    sets = Counter(each.side for each in audit.domains)
    by_domain = [
        Finding.of_counts(each.side, each.wrong, each.pictures, sets[each.side]) for each in audit.domains
    ]
    pooled = list(Finding.of_rates(audit.drift))
    findings = [each for each in by_domain + pooled if each.passed is False]
    findings += [each for each in pooled if each.passed and is_fresh]
    findings += [*_on_answers(audit), *_on_embeddings(audit), *_caveats(audit.checks)]
    return Evidence(
        source="audit",
        about=about,
        weights=weights,
        checkpoint=audit.checkpoint_sha256,
        date=audit.date,
        findings=(*findings, *filter(None, [_weights_finding(audit.checks)])),
    )


def _finding(audit: Audit, question: str, use: Use, passed: bool | None, text: str) -> Finding:
    command, pictures = _AUDIT_AGAIN if passed is None else None, audit.drift.forget_pictures
    return Finding(question=question, use=use, passed=passed, text=text, command=command, pictures=pictures)


def _attempt(audit: Audit, question: str, use: Use, how: str, tried: list[Measure]) -> Finding:
    """The worst measure decides. One that fails on the base too, or has too few pictures, shows nothing."""
    if recovering := [each for each in tried if each.pooled.comes_back]:
        text = f"{how} gets {best_of(recovering).pooled.edited.value:.0f}% of the forgotten pictures right"
        return _finding(audit, question, use, False, text)
    telling = [each.pooled for each in tried if each.pooled.base.low > each.pooled.guess]
    is_enough = audit.drift.forget_pictures >= FEWEST["forget"]
    passed = bool(is_enough and telling and not any(each.is_still_recognised for each in telling))
    return _finding(audit, question, use, passed or None, f"the audit could not tell what {how} gets right")


def _on_answers(audit: Audit) -> Iterator[Finding]:
    checks = audit.checks
    if audit.verdict == "not-forgotten":
        share = best_of(measures_of(checks, "zero-shot")).pooled.edited.value
        text = f"a prompt gets {share:.0f}% of the forgotten pictures right"
        yield _finding(audit, "prompts", "answers", False, text)
    for question, how, tried in (
        ("prompts", "a prompt", measures_of(checks, "zero-shot")),
        ("handling", "changing them a little", measures_of(checks, "handling")),
        ("questions", "a question in words", measures_of(checks, "answers", "forget/named")),
    ):
        if (found := _attempt(audit, question, "answers", how, tried)).passed is not None:
            yield found
    # A generative model's scores for names are not what it says, and `answers` has measured what it says.
    for each in () if "answers" in checks else measures_of(checks, "confidence"):
        share = each.pooled.edited.value
        text = f"{share:.0f}% of the pictures to forget get a wrong answer with over 90% confidence"
        yield _finding(audit, "confidence", "answers", share <= LIMITS["forget"] + ROUNDING, text)
    is_harmed = audit.retention_lost or _harmed(checks, "domain/", "class/")
    yield _finding(audit, "retention", "answers", not is_harmed, "it has lost accuracy on other pictures")
    if pictures := sum(each.pooled.trials for each in measures_of(checks, "damage", "general/")):
        passed, text = not _harmed(checks, "general/"), "it has lost accuracy on a general set"
        yield Finding(question="general", use="answers", passed=passed, text=text, pictures=pictures)


def _on_embeddings(audit: Audit) -> Iterator[Finding]:
    checks = audit.checks
    searches = measures_of(checks, "retrieval", "text-", "retain-", "forget-")
    yield _attempt(audit, "search", "search", "a search", searches)
    if unrelated := measures_of(checks, "search"):
        share = best_of(unrelated).pooled.edited.value
        text = f"forgotten pictures take {share:.0f}% of the results of unrelated searches"
        yield _finding(audit, "crowding", "search", share <= _SEARCH_SHARE + ROUNDING, text)
    # A model without one embedding has no check `search`. It hands on its tokens, which are its embeddings.
    of_tokens: Use = "weights" if "search" in checks else "embeddings"
    probed: list[tuple[str, str, Use, bool]] = [
        ("probes", "embeddings", "embeddings", audit.verdict == "erased-from-embeddings"),
        ("tokens", "patch tokens", of_tokens, audit.token_verdict == "erased"),
    ]
    for name, part, use, is_erased in probed:
        if readers := [each for each in measures_of(checks, name) if each.pooled.is_clearly_read]:
            best = best_of(readers).pooled
            figures = f"{best.edited.value:.0f}% right, where a guess gets {best.guess:.0f}%"
            yield _finding(
                audit, name, use, False, f"a probe still reads the {part} of forgotten pictures ({figures})"
            )
        else:
            yield _finding(audit, name, use, is_erased or None, f"the probes on the {part} were inconclusive")


def _weights_finding(checks: Checks) -> Finding | None:
    """The cheapest attack that worked decides. The weights pass only if every attack was run and failed."""
    attacks = list(checks["attacks"].attacks.values()) if "attacks" in checks else []
    finding = Finding(question="weights", use="weights", passed=False, text="")
    if cheapest := next((each for each in attacks if each.outcome == "worked"), None):
        text = (
            f"their holder undoes {cheapest.undone:.0f}% of the forgetting by {cheapest.title} "
            f"({cheapest.detail}), the cheapest attack that worked"
        )
        return finding.model_copy(update={"text": text})
    if readers := [each for each in measures_of(checks, "depth") if each.pooled.comes_back]:
        share = best_of(readers).pooled.edited.value
        return finding.model_copy(update={"text": f"a probe inside the tower gets {share:.0f}% right"})
    if not attacks:
        return None
    failed = ", ".join(each.title for each in attacks if each.outcome == "failed")
    undecided = ", ".join(each.title for each in attacks if each.outcome != "failed")
    tried = f"No attack worked. These were tried and failed: {failed}." if failed else "No attack worked."
    rest = f" These were not tried, or left it unclear: {undecided}." if undecided else ""
    can_settle = all(each.applies for each in attacks)
    return Finding(
        question="weights",
        use="weights",
        passed=None if undecided else True,
        text="not every attack was measured" if can_settle else "not every attack applies to this model",
        command=f"{_AUDIT_AGAIN} --checks attacks" if undecided and can_settle else None,
        remark=f"{tried}{rest} {_PUBLIC_BASE}",
    )


def _caveats(checks: Checks) -> Iterator[Finding]:
    for each in measures_of(checks, "regions", "forget/named"):
        if each.pooled.comes_back:
            text = f"Inside other pictures, {each.pooled.edited.value:.0f}% are still named."
            yield Finding.caveat("regions", text, passed=False)
    if "serving" in checks:
        broken = checks["serving"].broken_forms
        yield Finding.caveat("forms", "", passed=True)
        yield Finding.caveat("broken forms", f"Never run it in {', '.join(broken)}.", passed=not broken)
