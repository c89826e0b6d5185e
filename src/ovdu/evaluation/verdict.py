"""From the evidence on one set of weights to what may be done with them. Nothing else enters.

The worst finding decides. A failure on these weights stands whatever else is found, so more bad evidence
never improves a verdict.
"""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, get_args

from pydantic import Field

from ovdu.evaluation.evidence import CHECK, Evidence, Finding, Use
from ovdu.evaluation.metrics import Figures

Status = Literal["no", "not tested", "yes"]

TITLES: dict[Use, str] = {
    "answers": "Serving answers",
    "search": "An internal search index",
    "embeddings": "Handing out embeddings",
    "weights": "Handing out the weights",
}
_SOURCE_PHRASES = {
    "check": "in a check, ",
    "audit": "in an audit, ",
    "export": "as exported, ",
    "pins": "of its pins, ",
}
_NO_TEST = Finding(question="", use="answers", passed=None, text="nothing shows that it works", command=CHECK)


class Permission(Figures):
    status: Status
    reasons: tuple[str, ...] = ()
    command: str | None = None
    """The command that would settle it."""


class PlainAnswer(Figures):
    """The answer to "may I ship this?"."""

    may_serve: bool
    text: str
    """The verdict, the counts, the caveats, and then a line for each permission. It names no path."""
    permissions: dict[Use, Permission] = Field(default_factory=dict)


def _settles(new: Evidence, answer: Finding, old: Evidence, finding: Finding) -> bool:
    """Whether `answer`, from the evidence `new`, settles the failure or doubt `finding` in `old`."""
    if answer.question != finding.question or not set(old.about) <= set(new.about):
        return False
    is_of_forgetting = finding.question in ("forget", "check") and new.tried is not None
    if is_of_forgetting and not set(old.tried or old.about) <= set(new.tried or ()):
        return False
    if finding.passed is None:  # an audit's failure or doubt takes the place of "not tried"
        return bool(answer.passed) or (old.source, new.source) == ("test", "audit")
    # A failure of earlier weights is settled by a test of these, of the same kind and at least as large.
    is_retest = new.source in (old.source, "check") and answer.pictures >= finding.pictures
    return bool(answer.passed) and is_retest and old.inherited and not new.inherited


def standing(evidence: Sequence[Evidence]) -> Iterator[Finding]:
    """The failures and the open questions that no other evidence settles."""
    found = [(each, finding) for each in evidence for finding in each.all_findings()]

    for each, finding in found:
        if not finding.passed and not any(_settles(*other, each, finding) for other in found):
            if finding.use and finding.passed is False:
                where = _SOURCE_PHRASES.get(each.source, "") + "before the last change, " * each.inherited
                is_count = each.inherited and finding.question in ("forget", "retain")
                remedy = each.remedy if finding.use == "answers" else None
                command = CHECK if is_count else finding.command or remedy
                yield finding.model_copy(update={"text": where + finding.text, "command": command})
            else:
                yield finding
    if not any(each.source == "test" for each in evidence):
        yield _NO_TEST


def verdict(evidence: Sequence[Evidence], run: Path | None = None) -> PlainAnswer:
    """Judge each use by the worst finding that bears on it. `run` replaces RUN in the commands."""
    findings, uses = sorted(standing(evidence), key=lambda each: each.text), get_args(Use)
    permissions: dict[Use, Permission] = {}
    lines: list[str] = []
    for place, use in enumerate(uses):
        bearing = [each for first in uses[: place + 1] for each in findings if each.use == first]
        worst = [each for each in bearing if each.passed is False] or bearing
        status: Status = "yes" if not worst else "no" if worst[0].passed is False else "not tested"
        command = worst[0].command if worst and all(each.command for each in worst) else None
        own = _joined((each.text for each in worst if each.use == use), "; ")
        why = f" {own[0].upper()}{own[1:]}." if own and place else ""  # the headline gives those of serving
        how = f" To settle it: {command}" if own and command else ""
        lines.append(f"{TITLES[use]}: {status}.{why}{_remark(evidence, findings, use)}{how}")
        if command and run:
            command = " ".join(shlex.quote(str(run)) if each == "RUN" else each for each in command.split())
        reasons = tuple(dict.fromkeys(each.text for each in worst))
        permissions[use] = Permission(status=status, reasons=reasons, command=command)
    answers = permissions["answers"]
    headline = {
        "yes": "It may be served on pictures like these.",
        "not tested": f"Do not serve it yet: {'; '.join(answers.reasons)}.",
        "no": f"Do not serve it: {'; '.join(answers.reasons)}.",
    }[answers.status]
    counts = _joined((each.summary for each in evidence), " ")
    caveats = _joined((each.text for each in standing(evidence) if not each.use), " ")
    text = "\n".join(filter(None, (headline, counts, caveats, *lines)))
    return PlainAnswer(may_serve=answers.status == "yes", text=text, permissions=permissions)


def _remark(evidence: Sequence[Evidence], unsettled: Sequence[Finding], use: Use) -> str:
    """The newest remark on that use, unless other evidence has failed its question."""
    failed = {each.question for each in unsettled if each.passed is False}
    found = (finding for each in reversed(evidence) for finding in each.findings if finding.use == use)
    return next((f" {each.remark}" for each in found if each.remark and each.question not in failed), "")


def _joined(texts: Iterable[str], between: str) -> str:
    return between.join(dict.fromkeys(filter(None, texts)))
