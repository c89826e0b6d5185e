"""The model card inside a checkpoint."""

from pathlib import Path

from ovdu.audit.results import Audit
from ovdu.files import write_atomically
from ovdu.report.templating import render
from ovdu.store.record import RunRecord


def write_card(checkpoint: Path, record: RunRecord, audit: Audit | None = None) -> None:
    write_atomically(checkpoint / "README.md", render("card.md", run=record, audit=audit))
