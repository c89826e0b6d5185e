"""Finding the folders that list files point into. Lists rarely say where they start, or spell them alike."""

from collections.abc import Collection, Iterator
from pathlib import Path

from ovdu.data.messages import a_few
from ovdu.data.readers.walk import subfolders
from ovdu.errors import OvduError
from ovdu.names import name_key

_ANCESTORS_SEARCHED = 2

_CellName = tuple[str, str]


def find_cell_folders(list_folder: Path, cells: Collection[_CellName]) -> dict[_CellName, Path]:
    """The folder of each (domain, class), under the nearest root that has any of them."""
    for roots in _roots_by_distance(list_folder):
        found = {root: folders for root in roots if (folders := _existing_folders(root, cells))}
        if len(found) > 1:
            raise OvduError(
                f"The lists in {list_folder} fit several folders: {a_few([str(root) for root in found])}. "
                "Put the lists in the one that you mean, and give that as DATA."
            )
        for root, folders in found.items():
            return {cell: folders.get(cell, root.joinpath(*cell)) for cell in cells}
    raise OvduError(
        f"The lists in {list_folder} name pictures in folders such as {'/'.join(min(cells))}, which are not "
        "in, beside or just above that folder. Put the lists beside the domain folders."
    )


def _roots_by_distance(list_folder: Path) -> Iterator[list[Path]]:
    for folder in (list_folder, *list_folder.parents[:_ANCESTORS_SEARCHED]):
        yield [folder]
        yield subfolders(folder)


def _existing_folders(root: Path, cells: Collection[_CellName]) -> dict[_CellName, Path]:
    domain_folders = _by_key(root)
    class_folders = {
        domain: _by_key(folder)
        for domain in {domain for domain, _ in cells}
        if (folder := _domain_folder(name_key(domain), domain_folders))
    }
    return {
        (domain, label): folder
        for domain, label in cells
        if (folder := class_folders.get(domain, {}).get(name_key(label)))
    }


def _domain_folder(key: str, folders: dict[str, Path]) -> Path | None:
    # Copies of Office-Home call its fourth domain by either name.
    other_name = {"real": "realworld", "realworld": "real"}.get(key, key)
    return folders.get(key) or folders.get(other_name)


def _by_key(folder: Path) -> dict[str, Path]:
    return {name_key(child.name): child for child in subfolders(folder)}
