"""The card and the licence in `model/`. They are for whoever receives it, and name nothing private."""

import re
import shutil
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, model_info

from ovdu.evaluation.verdict import verdict
from ovdu.methods.gate.ledger import ledger_of
from ovdu.methods.gate.traces import find_circuit
from ovdu.models.guards import quietly
from ovdu.models.hub import folder_of
from ovdu.models.model import Model
from ovdu.models.tokens import BLANK_ABOVE
from ovdu.report.templating import render
from ovdu.runs.audit_file import read_audit
from ovdu.runs.evidence_folder import evidence_of
from ovdu.runs.folder import CHECKPOINT
from ovdu.runs.record import Base, RunRecord
from ovdu.runs.user_files import CARD, update_card

_LICENCE_FILES = ("LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "USE_POLICY*")
_LICENCE_KEYS = ("license", "license_name", "license_link")
_PATIENCE_SECONDS = 5


def write_card(folder: Path, record: RunRecord, edited: Model, run: Path) -> None:
    """`run` is the folder that holds its evidence."""
    audit = read_audit(run)
    # A gate of an earlier release may sit in the pooling head, where it blanks no token.
    blanks = record.gates and all(gate.site == "tokens" for gate in record.gates)
    card = render(
        "card.md",
        run=record,
        audit=audit,
        answer=verdict(evidence_of(record, run, audit)),
        origin=_origin(record.base, folder / CARD),
        readout=edited.readout,
        tiles_note=tiles_note(edited),
        last_block=f"{edited.tower.blocks_path}.{edited.readout.depth(edited.tower) - 1}" if blanks else None,
        blank_above=BLANK_ABOVE,
        added=find_circuit(edited),
        overflows=bool((wiring := ledger_of(edited).wiring) and wiring.stream.overflows_fp16),
        blocks=edited.tower.block_count,
    )
    update_card(folder, card)


def tiles_note(model: Model) -> str | None:
    if not model.can_tile:
        return None
    if model.is_tiled:
        return "Each tile is judged alone, and one that the gate misses stays readable."
    return (
        "The checkpoint's processor gives one view of each picture, so small print and fine detail "
        "are lost. Turning tiles on again weakens the gate, which was fitted without them."
    )


def copy_licence(folder: Path, *models: Model) -> None:
    """The files that state the base's terms, from the hub, the folder or the run that a model came from."""
    for model in models:
        if _is_on_hub(model.name, model.revision, model.library.name) or Path(model.name).is_dir():
            with quietly():  # the hub also complains where no pattern matches
                source = folder_of(model.name, model.revision, [*_LICENCE_FILES, "*config.json"])
            for place, pattern in product((source / CHECKPOINT, source), _LICENCE_FILES):
                for path in filter(Path.is_file, place.glob(pattern)):
                    shutil.copyfile(path, folder / path.name)


def _is_on_hub(name: str, revision: str | None, library: str) -> bool:
    """open_clip gives no revision, and its local models go by their absolute paths."""
    return bool(revision or (library == "open_clip" and re.fullmatch(r"[\w.-]+/[\w.-]+", name)))


def _origin(base: Base, card: Path) -> dict[str, str]:
    """The front matter that names the base and its licence, if the hub shows it to anybody."""
    stated: Any = {}
    if _is_on_hub(base.name, base.revision, base.library):
        with suppress(Exception):  # private, or no network: each release of the client has its own errors
            stated = ModelCard.load(card).data if card.is_file() else {}
            if not stated.get("base_model"):
                stated = model_info(base.name, token=False, timeout=_PATIENCE_SECONDS).card_data or {}
                stated["base_model"] = base.name
    return {key: stated[key] for key in ("base_model", *_LICENCE_KEYS) if stated.get(key)}
