"""`evidence/`: a file for each check and audit of a run, and for all that it inherited.

Files are only ever added, and named by their content, so commands that run side by side lose nothing.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from ovdu.evaluation.audit.findings import evidence_of_audit
from ovdu.evaluation.audit.results import Audit
from ovdu.evaluation.evidence import FORMAT_VERSION, Evidence, Finding, takedowns
from ovdu.files import as_json, write_together
from ovdu.runs.answer import own_evidence
from ovdu.runs.folder import EVIDENCE, LEDGER, writing_to
from ovdu.runs.record import RunRecord, read_stored

HOLDS_LEDGER = f"its folder still holds {LEDGER}, which tells of the pictures and gives the base back"


def stored_evidence(folder: Path) -> list[Evidence]:
    """Of the run's own weights and of earlier ones, to which a lift may return."""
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

    `audit` is the folder's, which may be the only record of itself.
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
