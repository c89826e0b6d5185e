"""Which column of a manifest or table plays which role, and what one row says."""

from collections.abc import Mapping, Sequence

from ovdu.data.catalogue import SIDE_WORDS, Side
from ovdu.errors import OvduError, unknown
from ovdu.names import loose_key
from ovdu.progress import warn

ROLE_NAMES: Mapping[str, tuple[str, ...]] = {
    "path": ("path", "file", "file_name", "file_path", "image", "image_path", "img", "picture"),
    "class": ("class", "class_name", "label", "fine_label", "category", "cls"),
    "domain": ("domain", "domain_name", "style"),
    "split": ("split", "side", "subset"),
}


def _columns_for(role: str, header: Sequence[str], chosen: Mapping[str, str]) -> list[str]:
    """The columns that could play `role`: the one chosen for it, else its namesake, else its synonyms."""
    taken = {loose_key(name) for other, name in chosen.items() if other != role}
    for names in [(chosen[role],)] if role in chosen else [(role,), ROLE_NAMES[role]]:
        keys = set(map(loose_key, names)) - taken
        if found := [column for column in header if loose_key(column) in keys]:
            return found
    return []


def count_roles(header: Sequence[str], chosen: Mapping[str, str]) -> int:
    return sum(bool(_columns_for(role, header, chosen)) for role in ROLE_NAMES)


def match_columns(header: Sequence[str], chosen: Mapping[str, str], origin: str) -> dict[str, str]:
    """Role to column, for the roles that `header` has. Only `path` is required."""
    matched = {}
    for role in ROLE_NAMES:
        found = _columns_for(role, header, chosen)
        if len(found) > 1:
            raise OvduError(
                f"In {origin}, each of the columns {', '.join(found)} could hold the {role}. "
                f"Rename the others, or choose with --column {role}=NAME."
            )
        if found:
            matched[role] = found[0]
        elif role in chosen:
            raise unknown("column", chosen[role], header)
    others = ", ".join(column for column in header if column.strip() and column not in matched.values())
    if "path" not in matched:
        raise OvduError(
            f"{origin} has no column of pictures; its other columns are {others or 'none'}. "
            "Call one `path`, or choose it with --column path=NAME."
        )
    if "class" not in matched and others:
        warn(f"{origin} is read without classes. If one of {others} holds them, pass --column class=NAME.")
    return matched


def empty_role(row: Mapping[str, str]) -> str | None:
    """The first role that a row needs and leaves empty."""
    return next((role for role in ("path", "domain", "class") if row.get(role) == ""), None)


def parse_side(value: str, where: str) -> Side | None:
    if not value:
        return None
    if value.lower() not in SIDE_WORDS:
        raise OvduError(f"{where}: {unknown('split', value, SIDE_WORDS)}")
    return SIDE_WORDS[value.lower()]
