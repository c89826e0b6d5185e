"""The list files of PACS, Office-Home and DomainNet: one `<domain>/<class>/<file> <label>` a line."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from ovdu.data.catalogue import Catalogue, Picture, Skipped, side_in
from ovdu.data.listing import portable_name, subfolders
from ovdu.data.readers.folders import Levels, is_initial, is_storage
from ovdu.data.readers.rows import MAX_LISTING_BYTES, catalogue_listed, listed_picture
from ovdu.errors import OvduError, a_few
from ovdu.files import decode_text, read_text
from ovdu.names import name_key
from ovdu.progress import track, warn_of

# A path runs to its last ending. Without one, it runs to the number.
_LINE = re.compile(
    r"""["']?(?P<path>.+\.[a-z][\w-]+|.+?(?=\W+\d+\W*$)|.+)(?:$|["'\s,;|]+(?P<label>.*))""", re.I
)
_LIST_FOLDER = re.compile(r"splits?(_.*)?|(image_?)?lists?|txt(_?lists)?", re.I)
_SNIFFED_BYTES = 2048
_MAX_LINE_LENGTH = 4096
_ANCESTORS_SEARCHED = 2
# Copies of Office-Home call its fourth domain by either name.
_SYNONYMS = {"real": "realworld", "realworld": "real"}
_USE_A_MANIFEST = "Give a manifest: a .csv file with the columns path, domain and class."


def find_lists(folder: Path) -> list[Path]:
    """The list files in `folder`, or in a folder such as `splits` inside it."""
    places = [folder, *(child for child in subfolders(folder) if _LIST_FOLDER.fullmatch(child.name))]
    found = {
        place: files for place in places if (files := [f for f in sorted(place.glob("*")) if _is_list(f)])
    }
    if len(found) > 1:
        raise OvduError(
            f"There are list files in several folders: {a_few([str(place) for place in found])}. Give the "
            "folder with the lists that you mean as DATA, or pass --layout domain/class to ignore them all."
        )
    return next(iter(found.values()), [])


def _is_list(file: Path) -> bool:
    if file.suffix.lower() != ".txt" or file.name[0] == "." or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = decode_text(stream.read(_SNIFFED_BYTES), errors="replace")
    # Paths alone may be any inventory, unless the file's name gives them a side.
    has_side = side_in(file.stem)[0] is not None
    lines = map(_parse, start.splitlines())
    return any(len(parts) >= 3 and "." in parts[-1] and (has_side or number) for parts, number in lines)


def _parse(line: str) -> tuple[list[str], str]:
    """The parts of a line's path, and the whole number after it, if there is one."""
    match = _LINE.fullmatch(line.strip()) if len(line) <= _MAX_LINE_LENGTH else None
    if not match or line.startswith("#") or "://" in line:
        return [], ""
    number = re.match(r"[0-9]*", match["label"] or "")
    return [part for part in re.split(r"[/\\]", match["path"]) if part.strip(".")], number[
        0
    ] if number else ""


def read_lists(files: Sequence[Path]) -> Catalogue:
    return catalogue_listed(_entries(files), f"The list {files[0]}")


def _entries(files: Sequence[Path]) -> Iterator[Picture | Skipped]:
    # PACS's `test` list is the whole domain, training pictures included; `crossval` is what is held out.
    crossval = [file for file in files if "crossval" in file.stem.lower()]
    superseded = {file.name.lower().replace("crossval", "test") for file in crossval}
    listed = {file: _names_by_folder(file) for file in files if file.name.lower() not in superseded}
    root, found = _find_folders(
        files[0].parent, {folder for folders in listed.values() for folder in folders}
    )
    domain_level, first_named = _read_levels(set(found.values()), files[0])
    for file, folders in track(listed.items(), "Finding listed pictures"):
        side = (
            "test" if file in crossval else side_in(file.stem.rpartition("_")[2])[0] or side_in(file.stem)[0]
        )
        for folder, names in folders.items():
            if not (levels := found.get(folder)):
                yield from (Skipped("/".join((*folder, name)), "listed, but missing") for name in names)
                continue
            # The folders' own spelling makes this the catalogue that the folders alone would give.
            domain = portable_name(levels[domain_level] if domain_level else root.name)
            place, label, start = (
                root.joinpath(*levels),
                portable_name(levels[-1]),
                "/".join(levels[first_named:]),
            )
            within = side or next(filter(None, (side_in(level)[0] for level in levels[first_named:-1])), None)
            for name in names:
                yield listed_picture(place, name, f"{start}/{name}", domain, label, within)


def _names_by_folder(file: Path) -> dict[Levels, list[str]]:
    """A number's base and order differ from list to list, so it only checks that the folders are classes."""
    names, numbers, ignored = defaultdict(list), set(), []
    lines = read_text(file, max_bytes=MAX_LISTING_BYTES).splitlines()
    for place, line in enumerate(map(str.strip, lines), start=1):
        parts, number = _parse(line)
        if len(parts) >= 2:
            names[tuple(parts[:-1])].append(parts[-1])
            numbers.add(number)
        elif line.strip(',;|"') and not line.startswith("#"):
            ignored.append(f"line {place} {line[:60]!r}")
    warn_of(f"Lines of {file} that are not `<domain>/<class>/<file> <label>`, and are ignored", ignored)
    if not names:
        raise OvduError(f"{file} has no line such as `sketch/dog/5281.png 0`. {_USE_A_MANIFEST}")
    if len(numbers - {""}) > len({folder[-1] for folder in names}):
        raise OvduError(
            f"{file} has more labels than folders, so those ({a_few(sorted({each[-1] for each in names}))}) "
            f"are not its classes. {_USE_A_MANIFEST}"
        )
    return names


def _find_folders(list_folder: Path, listed: Collection[Levels]) -> tuple[Path, dict[Levels, Levels]]:
    """Lists rarely say where they start, so take the nearest root that has any of their folders."""
    domain_level = next(iter(_domain_levels(listed)), None)
    nearby = (list_folder, *list_folder.parents[:_ANCESTORS_SEARCHED])
    for roots in (roots for folder in nearby for roots in ([folder], subfolders(folder))):
        fitting = {root: found for root in roots if (found := dict(_under(root, listed, domain_level)))}
        if len(fitting) > 1:
            raise OvduError(
                f"The lists in {list_folder} fit several folders: {a_few([str(root) for root in fitting])}. "
                f"If these are copies of the data, put the lists in the one that you mean. {_USE_A_MANIFEST}"
            )
        for root, found in fitting.items():
            return root, found
    raise OvduError(
        f"The lists in {list_folder} name pictures in folders such as {'/'.join(min(listed))}, which are not "
        "in, beside or just above that folder. Put the lists beside the domain folders. To read folders "
        "without their lists, pass --layout."
    )


def _under(
    root: Path, listed: Collection[Levels], domain_level: int | None
) -> Iterator[tuple[Levels, Levels]]:
    """Each listed folder that is under `root`, as it is spelt there.

    Some lists start with their author's folders. Those are dropped, but never the one that names the domain.
    """

    @cache
    def inside(levels: Levels) -> Mapping[str, str]:
        return {name_key(child.name): child.name for child in subfolders(root.joinpath(*levels))}

    def follow(names: Levels, levels: Levels = ()) -> Levels:
        for key in map(name_key, names):
            if not (name := inside(levels).get(key) or inside(levels).get(_SYNONYMS.get(key, key))):
                return ()
            levels += (name,)
        return levels

    for folder in listed:
        starts = range(max(0, len(folder) + domain_level) + 1 if domain_level else 1)
        if found := next(filter(None, (follow(folder[start:]) for start in starts)), ()):
            yield folder, found


def _domain_levels(folders: Collection[Levels]) -> list[int]:
    """Counted from the end: those above the class that tell folders apart, or else the nearest of them.

    A level of sides, of initials or of folders such as `images` names no domain.
    """

    def names_a_domain(level: int) -> bool:
        pairs = {(each[level], each[level + 1]) for each in folders if len(each) >= -level}
        return not all(
            is_storage(name) or side_in(name)[0] or is_initial(name, below) for name, below in pairs
        )

    levels = list(filter(names_a_domain, _above_class(folders)))
    return [level for level in levels if _varies(folders, level)] or levels[:1]


def _above_class(folders: Collection[Levels]) -> range:
    return range(-2, -max(map(len, folders)) - 1, -1)


def _varies(folders: Collection[Levels], level: int) -> bool:
    return len({each[level] for each in folders if len(each) >= -level}) > 1


def _read_levels(folders: Collection[Levels], file: Path) -> tuple[int | None, int]:
    """The level that names the domain, if any does, and the first that a picture's name needs."""
    domains = _domain_levels(folders)
    if len(domains) > 1 or len(set(map(len, folders))) > 1 or any(is_storage(each[-1]) for each in folders):
        raise OvduError(
            f"{file} lists folders such as {a_few(sorted(map('/'.join, folders)))}, which do not tell the "
            f"domain from the class. {_USE_A_MANIFEST}"
        )
    varying = [level for level in _above_class(folders) if _varies(folders, level)]
    return next(iter(domains), None), min([-1, *varying, *domains])
