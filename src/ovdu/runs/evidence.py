"""A run's evidence: its own figures, and a file in `evidence/` for each check, audit and inherited test.

Files are only ever added, and are named by their content, so commands that run side by side lose nothing.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ovdu.evaluation.audit.findings import evidence_of_audit
from ovdu.evaluation.audit.results import FORMAT_VERSION as AUDIT_VERSION
from ovdu.evaluation.audit.results import Audit
from ovdu.evaluation.evidence import (
    AUDIT,
    AUDIT_WITH_DATA,
    CHECK,
    FORMAT_VERSION,
    LIMITS,
    REFIT,
    Evidence,
    Finding,
    SetResult,
    Side,
    exceeds,
    open_questions,
    takedowns,
)
from ovdu.evaluation.metrics import ErrorCount, ErrorRates, Scores, has_suffered, keeps_recognising
from ovdu.files import as_json, write_json, write_together
from ovdu.methods.registry import is_built_in
from ovdu.runs.folder import EVIDENCE, LEDGER, writing_to
from ovdu.runs.migrate import migrate_audit
from ovdu.runs.record import RunRecord, read_stored

_SIDE_OF: dict[str, Side] = {
    "forget": "forget",
    "accuracy": "forget",
    "confidence": "forget",
    "retain": "retain",
    "retention": "retain",
}
"""Whether a finding's question is about forgetting or about retention."""
_BY_WORDS = Finding(
    question="check",
    use="answers",
    passed=None,
    text="its figures rest on the words' own labels, which no person has reviewed",
    command=CHECK,
)

HOLDS_LEDGER = f"its folder still holds {LEDGER}, which reveals the pictures and gives the base back"

AUDIT_RECORD = "audit.json"


def refit_command(record: RunRecord) -> str:
    """The command for a new run by the same method. A user's own is not named, since its name is a path."""
    method = record.settings.method
    return REFIT if record.gates else f"{REFIT} --method {method if is_built_in(method) else 'METHOD'}"


def own_evidence(record: RunRecord, tested: Collection[str] = ()) -> Iterator[Evidence]:
    """The record's figures as evidence. `tested` are the earlier gates whose tests the run has inherited."""
    checkpoint = record.checkpoint
    stamp = Evidence(
        source="test",
        about=(record.takedown,),
        weights=record.edited_fingerprint or "",
        checkpoint=checkpoint and checkpoint.sha256,
        date=record.date,
        remedy=refit_command(record),
    )
    if record.drift or not record.is_lifted:
        found = (*_accuracy_findings(record, record.after), *_test_findings(record), *_caveats(record))
        summary = " ".join(_summary(record, record.drift)) if record.drift else "Nothing was measured."
        sets = tuple(_sets(record, record.drift)) if record.drift else ()
        test = stamp.model_copy(update={"summary": summary, "sets": sets, "findings": found})
        advice = (Finding.caveat("advice", record.advice[side]) for side in advised_failures(record, test))
        yield test.model_copy(update={"findings": (*found, *advice)})
    for each in record.general:
        text = f"accuracy on a general set fell from {each.before:.1f} to {each.after:.1f}"
        finding = _finding("general set", not has_suffered(each.before, each.after), text)
        yield stamp.model_copy(update={"source": "general", "findings": (finding,)})
    if checkpoint and checkpoint.drift and not record.is_lifted:
        found = (
            *Finding.of_rates(checkpoint.drift),
            *_accuracy_findings(record, checkpoint.scores or Scores()),
        )
        failed = tuple(each for each in found if each.passed is False)
        yield stamp.model_copy(update={"source": "export", "findings": failed})
    # If an earlier gate's run is not known, the figures of its own fit are all that can be judged.
    for gate in (each for each in record.gates if each.name not in (record.takedown, *tested)):
        rates: dict[Side, float] = {"forget": gate.figures["misses"], "retain": gate.figures["false_alarms"]}
        found = (
            *(
                _finding(
                    side, rate <= LIMITS[side], f"an earlier gate errs on {rate:.0f}% of those to {side}"
                )
                for side, rate in rates.items()
            ),
            *[_BY_WORDS] * bool(gate.describe and gate.covers_all),
            *open_questions(is_gated=True, audit=AUDIT_WITH_DATA),
        )
        update = {"about": (gate.name,), "date": gate.date, "inherited": True, "findings": found}
        yield stamp.model_copy(update=update)


def advised_failures(record: RunRecord, test: Evidence) -> dict[Side, Finding]:
    """For each side on which the method has advice: the first failure of the run's own test, if any."""
    failed = [each for each in test.all_findings() if each.passed is False and each.question in _SIDE_OF]
    by_side = {_SIDE_OF[each.question]: each for each in reversed(failed)}
    return {side: by_side[side] for side in LIMITS if side in by_side and side in record.advice}


def _finding(question: str, passed: bool, text: str) -> Finding:
    return Finding(question=question, use="answers", passed=passed, text=text)


def _sets(record: RunRecord, drift: ErrorRates) -> Iterator[SetResult]:
    """A set for each domain, so that a large domain cannot hide a small one's failure."""
    split = record.split
    totals: dict[Side, tuple[int, int]] = {
        "forget": (drift.forget_pictures, drift.missed + drift.forget_partly),
        "retain": (drift.retain_pictures, drift.lost),
    }
    for side, (count, wrong) in totals.items():
        counted = split.train + split.test if drift.cross_validated else split.test
        pictures = [each for each in counted if (each.domain in split.forget) == (side == "forget")]
        own = (each for each in record.mistakes if each.side == side and not each.built_in)
        mistaken = {each.sha256: each.kind for each in own if each.counts}
        sizes = Counter(each.domain for each in pictures)
        if len(mistaken) != wrong or len(pictures) != count:  # the record does not list them all
            name = "+".join(sizes)
            sizes, mistaken = (
                Counter({name: count}),
                dict.fromkeys([*mistaken, *map(str, range(wrong))][:wrong], name),
            )
        for domain, size in sizes.items():
            keys = tuple(key for key, kind in mistaken.items() if kind == domain)
            files = {each.sha256: each.name for each in pictures if len(sizes) == 1 or each.domain == domain}
            errors = ErrorCount(pictures=size, wrong=len(keys))
            yield SetResult(**dict(errors), name=domain, side=side, fresh=errors, files=files, mistaken=keys)


def _accuracy_findings(record: RunRecord, after: Scores) -> Iterator[Finding]:
    before, split = record.before, record.split
    if before.forget_accuracy is None or after.forget_accuracy is None:
        return
    parts = [("forget accuracy", before.forget_accuracy, after.forget_accuracy, 100 / len(split.classes))]
    if before.unseen.forget_accuracy and after.unseen.forget_accuracy:
        own = (each.label for each in split.test if each.domain in split.forget)
        labels = Counter(label for label in own if label not in split.seen)
        unseen = 100 * max(labels.values()) / labels.total()  # what always giving the commonest label scores
        parts.append(
            ("that of unseen classes", before.unseen.forget_accuracy, after.unseen.forget_accuracy, unseen)
        )
    failures = [
        f"forgetting failed: {name} went from {old:.1f} to {new:.1f}, where chance is {chance:.1f}"
        for name, old, new, chance in parts
        if keeps_recognising(old, new, chance)
    ]
    yield _finding("accuracy", not failures, "".join(failures[:1]))
    retained = [
        (old or 0, after.by_domain.get(name) or 0)
        for name, old in before.by_domain.items()
        if name not in split.forget
    ]
    old, new = max(retained, key=lambda pair: pair[0] - pair[1])
    text = f"retention suffered: a retained domain's accuracy fell from {old:.1f} to {new:.1f}"
    yield _finding("retention", not has_suffered(old, new), text)


def _test_findings(record: RunRecord) -> Iterator[Finding]:
    drift, earlier = record.drift, record.earlier
    if drift is None:
        yield from (Finding.of_counts(side, 0, 0) for side in LIMITS)
    elif (
        exceeds(drift.lost + drift.retain_partly, drift.retain_pictures, LIMITS["retain"])
        and drift.retain_partly
    ):
        text = f"{drift.retain_partly} pictures to keep were blanked in part, and may be lost"
        yield Finding(question="check", use="answers", passed=None, text=text, command=CHECK)
    if drift and record.confidently_wrong is not None and not record.talks:
        misled, count = record.confidently_wrong, drift.forget_pictures
        text = f"{misled} of {count} pictures to forget get a wrong class with over 90% confidence"
        yield _finding("confidence", not exceeds(misled, count, LIMITS["forget"]), text)
    if earlier and exceeds(earlier.released, earlier.set_aside, LIMITS["forget"]):
        text = f"{earlier.released} of {earlier.set_aside} pictures that earlier edits forgot get through"
        yield _finding("forget", False, text)
    if record.by_words:
        yield _BY_WORDS
    is_fitted = not drift or drift.cross_validated
    yield from open_questions(is_gated=bool(record.gates), audit=AUDIT_WITH_DATA if is_fitted else AUDIT)


def _summary(record: RunRecord, drift: ErrorRates) -> Iterator[str]:
    if record.by_words:
        yield "Words labelled these pictures, so the counts show only agreement with the words."
    named = "" if record.is_lifted else ", ".join(record.settings.describe or record.split.forget)
    named = "" if named in ("", "forget") else f" ({named})"
    yield f"Its own test missed {drift.missed + drift.forget_partly} of {drift.forget_pictures} pictures"
    yield f"to forget{named}, and lost {drift.lost} of {drift.retain_pictures} others."
    if drift.cross_validated:
        yield "These counts are cross-validated."
    if earlier := record.earlier:
        if taken := [name for name in earlier.domains if name in record.split.forget]:
            yield f"Earlier edits already take {', '.join(taken)}."
        if earlier.set_aside:
            yield f"Not counted: {earlier.set_aside} more, which earlier edits take."
        forgotten = max(0, drift.forget_pictures - drift.missed - drift.forget_partly - earlier.forgotten)
        yield f"The newest edit adds {forgotten} forgotten, and {max(0, drift.lost - earlier.lost)} lost."


def _caveats(record: RunRecord) -> Iterator[Finding]:
    """What is known of pictures that are unlike the run's own."""
    kinds = sorted(record.ordinary.items(), key=lambda item: -item[1].wrong)
    text = "Other kinds of picture were not tried, and may be lost."
    if losses := [f"{each.wrong} of {each.pictures} {kind}" for kind, each in kinds if each.wrong]:
        text = f"Of the built-in pictures, it loses {', '.join(losses)}."
    elif kinds:
        text = f"It loses none of {sum(each.pictures for _, each in kinds)} built-in pictures of other kinds."
    if taken := sorted({kind for each in record.takedowns for kind in each.takes_kinds or ()}):
        text += f" It takes {', '.join(taken)} to belong to what it forgets, and does not spare them."
    if record.blanks_regions is False:
        text += " It judges whole pictures, and does not find one inside another."
    elif not record.blanks_regions:
        text += " A picture inside another may still be recognised."
    yield Finding.caveat("reach", text)


def stored_evidence(folder: Path) -> list[Evidence]:
    """It covers the run's own weights, and earlier ones to which lifting a gate may return."""
    paths = sorted((folder / EVIDENCE).glob("[!.]*.json"))
    return [read_stored(path, Evidence, FORMAT_VERSION, "Copy it again.") for path in paths]


def add_evidence(folder: Path, evidence: Iterable[Evidence]) -> None:
    texts = {as_json(each): f"{each.date or 'undated'}-{each.source}" for each in evidence}
    names = {
        text: f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:12]}.json" for text, name in texts.items()
    }
    with writing_to(folder):
        write_together({folder / EVIDENCE / name: text for text, name in names.items()})


def evidence_of(record: RunRecord, folder: Path, audit: Audit | None) -> list[Evidence]:
    """All that bears on the record's weights: its own figures first, and then the rest by date.

    `audit` is the folder's `audit.json`, which counts even if `evidence/` has no file for it.
    """
    found = stored_evidence(folder)
    if audit and not any(each.source == "audit" and each.date == audit.date for each in found):
        found.append(evidence_of_audit(audit, (record.takedown,), audit.edited_fingerprint, is_fresh=False))
    found = [each for each in found if each.weights == record.edited_fingerprint]
    found.sort(key=lambda each: (each.source != "test", each.date or ""))
    return [*own_evidence(record, takedowns(found)), *found]


def of_files(checkpoint: object) -> list[Evidence]:
    """What is wrong with a checkpoint's folder now. It is never stored, since removing the file mends it."""
    if not (isinstance(checkpoint, str | Path) and any(Path(checkpoint).expanduser().rglob(LEDGER))):
        return []
    found = Finding(
        question="ledger", use="answers", passed=False, text=HOLDS_LEDGER, command="ovdu export RUN"
    )
    return [Evidence(source="files", weights="", findings=(found,))]


def read_audit(folder: Path) -> Audit | None:
    """None where the folder has not been audited."""
    path = folder / AUDIT_RECORD
    return (
        read_stored(path, Audit, AUDIT_VERSION, "Run ovdu audit again.", migrate_audit)
        if path.is_file()
        else None
    )


def write_audit(folder: Path, audit: Audit) -> None:
    write_json(folder / AUDIT_RECORD, audit)
