"""Which domains a run forgets, and which classes it sees."""

import random
from collections.abc import Sequence
from decimal import ROUND_HALF_UP, Decimal

from ovdu.config import SplitSettings
from ovdu.errors import OvduError
from ovdu.names import match_name

DEFAULT_SEEN_FRACTION = 0.5
_DEFAULT_SEEN_AT_LEAST = 2


def choose_forget(domains: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """The domains that `names` spell. At least one domain must go, and one must stay."""
    if len(domains) == 1:
        raise OvduError(
            f"The data has one domain, '{domains[0]}', and unlearning needs one to forget and one to keep. "
            "Add a folder for each domain, or name a table's domain column with --column domain=NAME."
        )
    if not names:
        raise OvduError(f"Name a domain to forget with --forget. The data has: {', '.join(domains)}.")
    forget = tuple(dict.fromkeys(match_name("domain", name, domains) for name in names))
    if len(forget) == len(domains):
        raise OvduError(
            f"--forget names every domain ({', '.join(domains)}), so nothing is left to retain. "
            "Leave one out, or add pictures of a domain to keep."
        )
    return forget


def require_rivals(classes: Sequence[str]) -> None:
    if len(classes) == 1:
        raise OvduError(
            f"The data has one class, '{classes[0]}', so every answer would be right. Give a folder for each "
            "class, or a manifest with each picture's path and class."
        )


def choose_seen(classes: Sequence[str], settings: SplitSettings, min_seen: int) -> tuple[str, ...]:
    """For one seed, the classes of a smaller fraction are among those of a larger one."""
    if settings.seen and settings.seen_fraction is not None:
        raise OvduError("--seen and --seen-fraction both choose the seen classes. Give only one of them.")
    if settings.seen:
        seen = {match_name("class", name, classes) for name in settings.seen}
        remedy = "Name more with --seen"
    else:
        shuffled = list(classes)
        random.Random(f"{settings.seed}/classes").shuffle(shuffled)
        seen = set(shuffled[: _seen_count(len(classes), settings.seen_fraction)])
        remedy = "Raise --seen-fraction"
    if len(seen) < min_seen:
        if len(classes) < min_seen:
            remedy = "Add classes to the data"
        raise OvduError(
            f"Training would see {len(seen)} of {len(classes)} classes, and this method needs at least "
            f"{min_seen} seen classes. {remedy}."
        )
    return tuple(label for label in classes if label in seen)


def _seen_count(classes: int, fraction: float | None) -> int:
    if fraction is None:
        return max(_DEFAULT_SEEN_AT_LEAST, _seen_count(classes, DEFAULT_SEEN_FRACTION))
    # In decimal, since 0.58 × 25 falls just short of 14.5 in binary.
    return int((Decimal(str(fraction)) * classes).to_integral_value(ROUND_HALF_UP))
