"""Keeping an audit: in its run's folder, or in one of its own."""

from pathlib import Path

from ovdu.audit.results import Audit
from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.runs.audit_file import AUDIT, read_audit, write_audit
from ovdu.runs.card import write_card
from ovdu.runs.folder import CHECKPOINT, is_run, locked, require_free, writing_to
from ovdu.runs.page import write_page
from ovdu.runs.run import Run, open_run
from ovdu.scoring.comparison import Comparison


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


def store_in_folder(
    folder: Path, comparison: Comparison, run: Run | None, audit: Audit, *, with_pictures: bool
) -> None:
    with locked(folder), writing_to(folder):
        require_audit_folder(folder)  # another command may have taken it meanwhile
        open_audit_folder(folder, comparison.after.model)
        write_audit(folder, audit)
        write_page(folder, comparison, run, audit, with_pictures=with_pictures)


def store_in_run(run: Run, comparison: Comparison, audit: Audit, *, with_pictures: bool) -> None:
    with locked(run.folder), writing_to(run.folder):
        run = open_run(run)  # an export may have replaced the checkpoint meanwhile
        write_audit(run.folder, audit)
        if run.checkpoint and (run.folder / CHECKPOINT).is_dir():
            write_card(run.folder / CHECKPOINT, run, comparison.after.model, audit)
        write_page(run.folder, comparison, run, audit, with_pictures=with_pictures)
