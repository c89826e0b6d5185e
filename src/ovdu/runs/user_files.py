"""Writing into `model/` again without losing what its owner has added or changed there."""

import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path

from ovdu.files import decode_text, write_atomically
from ovdu.progress import warn

CARD = "README.md"
REPLACED = "replaced"

_CHECKSUMS = "<!-- A checksum of each line that ovdu wrote, by which it keeps your changes: {} -->"
_CHECKSUMS_LINE = re.compile(rf"\n?^{_CHECKSUMS.format('([0-9a-f ]*)')}$\n?", re.MULTILINE)


def set_aside(files: Sequence[Path], run: Path) -> None:
    """Move files that must make way, and may hold somebody's work, to a new folder in the run's."""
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
    """Write the card `text`, with the changes that were made to the one before it."""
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
    """Whether it may hold an outdated answer of ovdu's that cannot be told from its owner's words."""
    with suppress(UnicodeDecodeError):
        text = decode_text(card.read_bytes()) if card.is_file() else ""
        return "ovdu" in text and not _CHECKSUMS_LINE.search(text)
    return True


def _checksum(line: str) -> str:
    return f"{zlib.crc32(line.rstrip().encode(errors='replace')) % 2**16:04x}"


def _merged(written: list[str], edited: list[str], new: list[str]) -> Iterator[str]:
    """A three-way merge with the checksums of the lines `written`. Where both changed a line, both stay."""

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
        for place in range(start, stop):
            yield from added.get(place, ())
            if kind == "equal" and place not in removed:
                yield new[first + place - start]
        if kind != "equal":
            yield from new[first:last]
    yield from added.get(len(written), ())
