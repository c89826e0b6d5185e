"""Keeping messages about thousands of pictures to one line."""

from collections.abc import Sequence
from pathlib import Path

from ovdu.data.catalogue import Skipped
from ovdu.errors import OvduError
from ovdu.progress import warn

_SHOWN = 4


def a_few(items: Sequence[str]) -> str:
    rest = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + rest


def describe_skipped(skipped: Sequence[Skipped]) -> str:
    return a_few([f"{entry.path}: {entry.reason}" for entry in skipped])


def no_pictures(folder: Path, skipped: Sequence[Skipped]) -> OvduError:
    others = f" that can be read ({describe_skipped(skipped)})" if skipped else ""
    return OvduError(f"{folder} holds no pictures{others}. Check the path.")


def warn_of(problem: str, items: Sequence[str]) -> None:
    """One warning that counts `items` and names the first few, if there are any."""
    if items:
        warn(f"{problem} ({len(items)}): {a_few(items)}.")


def warn_of_skipped(skipped: Sequence[Skipped]) -> None:
    if skipped:
        warn(f"Skipped files ({len(skipped)}): {describe_skipped(skipped)}.")
