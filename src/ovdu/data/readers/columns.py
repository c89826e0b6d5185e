"""Which column of a manifest or table plays which role, and what one row says."""

import re
from collections.abc import Mapping, Sequence

from ovdu.data.catalogue import SIDE_WORDS, Catalogue, Side, side_in
from ovdu.errors import OvduError, unknown
from ovdu.names import loose_key, name_key
from ovdu.progress import warn

ROLE_NAMES: Mapping[str, tuple[str, ...]] = {
    "path": ("path", "file", "file_name", "file_path", "image", "image_path", "img", "picture"),
    "class": ("class", "class_name", "label", "fine_label", "category", "cls"),
    "domain": ("domain", "domain_name", "style"),
    "split": ("split", "side", "subset"),
}
SIDES = "sides"
"""No role, but what the values of the split column stand for, as in `0:train,1:val,2:test`."""
NO_COLUMN = "none"
SORT_COLUMNS = ("score", "sorted_by", "describe", "unlike")
_LIST = re.compile(r"""\[.*\]|\{.*\}|\(\s*["'\d].*,.*\)""", re.DOTALL)
"""As JSON, Python, NumPy or a database writes one."""
_NO_VALUE = re.compile(r"|NaN|nan|NA|N/A|n/a|<NA>|NULL|null|\\N|#N/A|#[A-Z/0]+[!?]")
"""As pandas, R, a database or a spreadsheet's failed formula leaves a cell."""


class NoPicturesError(OvduError):
    """A table holds no pictures, and no paths to any."""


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
        if chosen.get(role) == NO_COLUMN and NO_COLUMN not in header:
            continue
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
        raise NoPicturesError(
            f"{origin} has no column of pictures; its other columns are {others or 'none'}. "
            "Call one `path`, or choose it with --column path=NAME. If the pictures are in archives, "
            "unpack those and give their folder."
        )
    if "class" not in {*matched, *chosen} and others and "score" not in map(str.lower, header):
        warn(f"{origin} is read without classes. If one of {others} holds them, pass --column class=NAME.")
    return matched


def empty_role(row: Mapping[str, str]) -> str | None:
    """The first role that a row needs and leaves empty."""
    roles = (role for role in ("path", "domain", "class") if role in row)
    return next((role for role in roles if _NO_VALUE.fullmatch(row[role])), None)


def refuse_lists(catalogue: Catalogue, origin: str) -> Catalogue:
    """`dog|cat` is a list where a dog and a cat occur elsewhere too, and `tench, Tinca tinca` is a name."""
    for role, names in {"class": catalogue.classes, "domain": catalogue.domains}.items():
        keys = set(map(name_key, names))
        for name in names:
            parts = set(map(name_key, re.split(r"[,;|\n]", name)))
            if _LIST.fullmatch(name) or (len(parts) > 1 and parts <= keys):
                raise OvduError(
                    f"In {origin}, the {role} {name[:80]!r} is a list or an object, where one name belongs. "
                    f"Give each picture one {role}, choose another column with --column {role}=NAME, or read "
                    f"none with --column {role}={NO_COLUMN}."
                )
    return catalogue


def parse_side(value: str, chosen: Mapping[str, str], where: str) -> Side | None:
    meanings = dict(pair.replace(" ", "").partition(":")[::2] for pair in chosen.get(SIDES, "").split(","))
    side = side_in(meanings.get(value.removesuffix(".0"), value))[0]
    if value and not side:
        raise OvduError(
            f"{where}: {unknown('split', value, SIDE_WORDS)} Or say what the values stand for, "
            f"as in --column {SIDES}=0:train,1:val,2:test, or ignore them with --column split={NO_COLUMN}."
        )
    return side
