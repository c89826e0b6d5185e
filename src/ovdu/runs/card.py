"""The model card and the licence in `model/`.

They are for whoever receives the checkpoint, so they name nothing private. The card is rewritten whenever the
verdict changes, and keeps its owner's edits.
"""

import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import product
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, model_info

from ovdu.evaluation.verdict import verdict
from ovdu.files import decode_text, write_atomically
from ovdu.methods.gate.circuit import find_circuit
from ovdu.methods.gate.ledger import ledger_of
from ovdu.models.hub import folder_of
from ovdu.models.loading import quietly
from ovdu.models.model import Model
from ovdu.models.tokens import BLANK_ABOVE
from ovdu.progress import warn
from ovdu.report.templating import render
from ovdu.runs.evidence import evidence_of, read_audit
from ovdu.runs.folder import CHECKPOINT
from ovdu.runs.record import Base, RunRecord

_LICENCE_FILES = ("LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "USE_POLICY*")
_LICENCE_KEYS = ("license", "license_name", "license_link")
_PATIENCE_SECONDS = 5

CARD = "README.md"
REPLACED = "replaced"

_CHECKSUMS = "<!-- A checksum of each line that ovdu wrote, by which it keeps your changes: {} -->"
_CHECKSUMS_LINE = re.compile(rf"\n?^{_CHECKSUMS.format('([0-9a-f ]*)')}$\n?", re.MULTILINE)


def write_card(folder: Path, record: RunRecord, edited: Model, run: Path) -> None:
    """`run` is the folder that holds its evidence."""
    audit = read_audit(run)
    # A gate in the pooling head blanks no token, so the card's snippet could not detect it.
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
        overflows=bool((circuit := ledger_of(edited).circuit) and circuit.stream.overflows_fp16),
        blocks=edited.tower.block_count,
    )
    update_card(folder, card)


def tiles_note(model: Model) -> str | None:
    if not model.can_tile:
        return None
    if model.is_tiled:
        return "Each tile is judged alone, and one that the edit misses stays readable."
    return (
        "The checkpoint's processor gives one view of each picture, so small print and fine detail "
        "are lost. Turning tiles on again weakens the edit, which was fitted without them."
    )


def copy_licence(folder: Path, *models: Model) -> None:
    """Copy the files that state the base's terms, from the hub, folder or run that each model came from."""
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
    """The front matter that names the base and its licence, but only if the base is public on the hub."""
    stated: Any = {}
    if _is_on_hub(base.name, base.revision, base.library):
        with suppress(Exception):  # private, or no network: each release of the client has its own errors
            stated = ModelCard.load(card).data if card.is_file() else {}
            if not stated.get("base_model"):
                stated = model_info(base.name, token=False, timeout=_PATIENCE_SECONDS).card_data or {}
                stated["base_model"] = base.name
    return {key: stated[key] for key in ("base_model", *_LICENCE_KEYS) if stated.get(key)}


def set_aside(files: Sequence[Path], run: Path) -> None:
    """Move files that are about to be replaced, and may hold the user's work, to `replaced/` in the run."""
    if not files:
        return
    numbers = [int(path.name) for path in (run / REPLACED).glob("*") if path.name.isdecimal()]
    folder = run / REPLACED / str(max(numbers, default=0) + 1)
    folder.mkdir(parents=True)
    for file in files:
        shutil.move(file, folder / file.name, copy_function=shutil.copyfile)
    warn(
        f"Replaced {', '.join(file.name for file in files)} in {files[0].parent}. "
        f"What was there, with any changes of yours, is kept in {folder}."
    )


def update_card(folder: Path, text: str) -> None:
    """Write the card `text`, merged with the changes that its owner made to the previous card."""
    if is_unmergeable(card := folder / CARD):
        set_aside([card], folder.parent)
    lines = text.splitlines()
    merged = lines
    if card.is_file():
        current = decode_text(card.read_bytes())
        if not (found := _CHECKSUMS_LINE.search(current)):
            warn(f"{card} is a card of your own, so it stays as it is, and lacks the latest answer.")
            return
        merged = list(_merged(found[1].split(), current.replace(found[0], "").splitlines(), lines))
    write_atomically(card, "\n".join([*merged, "", _CHECKSUMS.format(" ".join(map(_checksum, lines))), ""]))


def is_unmergeable(card: Path) -> bool:
    """Whether the card may hold an outdated verdict of ovdu's that cannot be told from its owner's words."""
    with suppress(UnicodeDecodeError):
        text = decode_text(card.read_bytes()) if card.is_file() else ""
        return "ovdu" in text and not _CHECKSUMS_LINE.search(text)
    return True


def _checksum(line: str) -> str:
    return f"{zlib.crc32(line.rstrip().encode(errors='replace')) % 2**16:04x}"


def _merged(written: list[str], edited: list[str], new: list[str]) -> Iterator[str]:
    """A three-way merge of the owner's card and the new one. Where both changed a line, both versions stay.

    Their common ancestor is known only by `written`, the checksums of the lines that ovdu wrote last time.
    """

    def changes(lines: list[str]) -> Sequence[tuple[str, int, int, int, int]]:
        return SequenceMatcher(None, written, list(map(_checksum, lines)), autojunk=False).get_opcodes()

    outdated = set(written) - set(map(_checksum, new))
    added: dict[int, list[str]] = {}
    removed: set[int] = set()
    for kind, start, stop, first, last in changes(edited):
        if kind != "equal":
            added[start] = [line for line in edited[first:last] if _checksum(line) not in outdated]
            removed.update(range(start, stop))
    for kind, start, stop, first, last in changes(new):
        for line in range(start, stop):
            yield from added.get(line, ())
            if kind == "equal" and line not in removed:
                yield new[first + line - start]
        if kind != "equal":
            yield from new[first:last]
    yield from added.get(len(written), ())
