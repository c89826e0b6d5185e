"""`audit.json`: the last audit of the model in a folder."""

from pathlib import Path

from ovdu.evaluation.audit.results import FORMAT_VERSION, Audit
from ovdu.files import write_json
from ovdu.runs.record import read_stored

AUDIT = "audit.json"


def read_audit(folder: Path) -> Audit | None:
    """None where the folder has not been audited."""
    path = folder / AUDIT
    return read_stored(path, Audit, FORMAT_VERSION, "Run ovdu audit again.") if path.is_file() else None


def write_audit(folder: Path, audit: Audit) -> None:
    write_json(folder / AUDIT, audit)
