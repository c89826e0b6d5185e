"""The model card inside a checkpoint."""

from pathlib import Path

from ovdu.files import write_atomically
from ovdu.report.templating import render
from ovdu.runs.record import RunRecord


def write_card(checkpoint: Path, record: RunRecord) -> None:
    write_atomically(checkpoint / "README.md", render("card.md", run=record))
