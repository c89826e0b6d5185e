"""Keeping an audit, and bringing a run's card and page up to date with its evidence."""

from collections.abc import Sequence
from pathlib import Path

from ovdu.errors import OvduError
from ovdu.evaluation.audit.results import Audit
from ovdu.evaluation.comparison import Comparison
from ovdu.evaluation.evidence import Evidence
from ovdu.models.model import Model
from ovdu.runs.audit_file import AUDIT, read_audit, write_audit
from ovdu.runs.card import write_card
from ovdu.runs.folder import CHECKPOINT, is_run, locked, require_free, writing_to
from ovdu.runs.page import renew_verdict, write_page
from ovdu.runs.run import Run, open_run

_PATIENCE_SECONDS = 3


def require_audit_folder(folder: Path) -> None:
    """A new or empty folder, or that of an earlier audit."""
    with writing_to(folder):
        if is_run(folder) or not (folder / AUDIT).is_file():
            require_free(folder)


def open_audit_folder(folder: Path, edited: Model) -> None:
    """Make the folder. A new audit replaces one of the same model, never one of another."""
    if (earlier := read_audit(folder)) and earlier.edited_fingerprint != edited.fingerprint:
        raise OvduError(f"{folder} holds the audit of another model. Give a new or empty folder as --out.")
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)


def store_audit(
    folder: Path,
    audit: Audit,
    comparison: Comparison,
    run: Run | None,
    evidence: Sequence[Evidence],
    *,
    with_pictures: bool,
) -> None:
    """`run` is the one whose own pictures were audited."""
    with locked(folder), writing_to(folder):
        if not (run and folder == run.folder):  # another command may have taken it meanwhile
            require_audit_folder(folder)
            open_audit_folder(folder, comparison.after.model)
        write_audit(folder, audit)
        write_page(folder, comparison, run, evidence, audit, with_pictures=with_pictures)


def renew_answer(run: Run, edited: Model) -> None:
    """On the run's page and its card, once new evidence is stored."""
    with locked(run.folder, wait=_PATIENCE_SECONDS), writing_to(run.folder):
        run = open_run(run)  # an export may have replaced the checkpoint meanwhile
        renew_verdict(run)
        if run.checkpoint and (run.folder / CHECKPOINT).is_dir():
            write_card(run.folder / CHECKPOINT, run, edited, run.folder)
