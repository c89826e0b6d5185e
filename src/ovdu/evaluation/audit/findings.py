"""An audit as evidence: each check answers a question by its worst measure."""

from collections.abc import Iterator

from ovdu.evaluation.audit.damage import harmed
from ovdu.evaluation.audit.results import Audit, Measure
from ovdu.evaluation.audit.ruling import best_of, chance_of, comes_back, still_recognised
from ovdu.evaluation.evidence import AUDIT_WITH_DATA, FEWEST, LIMITS, Evidence, Finding, Use

_CROWDS_A_SEARCH = 5
"""The percentage of the results that forgotten pictures may take."""


def evidence_of_audit(audit: Audit, about: tuple[str, ...], weights: str, *, is_fresh: bool) -> Evidence:
    """Its counts speak for the edit only if its pictures are new, and against it in any case."""
    counts = [Finding.of_counts(each.side, each.wrong, each.pictures) for each in audit.domains]
    pooled = list(Finding.of_drift(audit.drift))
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
