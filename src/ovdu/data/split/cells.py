"""Each cell's pictures, shuffled into the piles that a split is dealt from."""

import random
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import product

from ovdu.data.catalogue import Catalogue, Picture, Side
from ovdu.names import name_key


@dataclass(frozen=True, eq=False)
class Cell:
    """One class in one domain, or a whole domain where there are no classes.

    Roles that the source does not keep apart share one pile: the very same deque.
    """

    domain: str
    label: str | None
    train: deque[Picture]
    validation: deque[Picture]
    test: deque[Picture]

    @property
    def has_official_test(self) -> bool:
        return self.test is not self.train

    def __str__(self) -> str:
        return f"{self.domain}/{self.label}" if self.label else self.domain


def shuffled_cells(catalogue: Catalogue, seed: int) -> list[Cell]:
    """Each cell has a generator of its own, so no cell's content changes another's order."""
    grouped: dict[tuple[str, str], list[Picture]] = defaultdict(list)
    sides: dict[str, set[Side | None]] = defaultdict(set)
    for picture in catalogue.pictures:
        grouped[picture.domain, picture.label or ""].append(picture)
        sides[picture.domain].add(picture.side)
    # Data that is all on one side, such as a hub set with only `train`, has no official split.
    is_split = len({side for found in sides.values() for side in found}) > 1

    cells = []
    for domain, label in sorted(grouped, key=lambda pair: (name_key(pair[0]), name_key(pair[1]))):
        pictures = sorted(grouped[domain, label], key=_file_name_first)
        random.Random(f"{seed}/{name_key(domain)}/{name_key(label)}").shuffle(pictures)
        if not label:
            pictures = _alternate_folders(pictures)
        cells.append(_into_piles(domain, label or None, pictures, sides[domain] if is_split else set()))
    return cells


def _file_name_first(picture: Picture) -> tuple[str, str]:
    """An order that folders, lists, manifests and tables of the same pictures agree on."""
    return picture.name.rpartition("/")[2], picture.name


def _alternate_folders(pictures: Iterable[Picture]) -> list[Picture]:
    """One picture from each folder in turn, so that a large folder does not crowd out the rest."""
    folders: dict[str, list[Picture]] = defaultdict(list)
    for picture in pictures:
        folders[picture.name.rpartition("/")[0]].append(picture)
    turns = [(turn, picture) for inside in folders.values() for turn, picture in enumerate(inside)]
    return [picture for _, picture in sorted(turns, key=lambda pair: pair[0])]


def _into_piles(domain: str, label: str | None, pictures: list[Picture], sides: set[Side | None]) -> Cell:
    held_out = [side for side in ("test", "validation") if side in sides]
    rest = deque(picture for picture in pictures if picture.side not in held_out)
    # With `train` and `val` alone, `val` is the only held-out side, and so it is the test.
    official = [deque(picture for picture in pictures if picture.side == side) for side in held_out]
    test, validation, *_ = (*official, rest, rest)
    return Cell(domain, label, rest, validation, test)


def missing_cells(
    filled: Collection[tuple[str, str | None]], domains: Iterable[str]
) -> list[tuple[str, str]]:
    """The (domain, class) pairs that have no picture although another domain has that class."""
    labels = sorted({label for _, label in filled if label}, key=name_key)
    return [cell for cell in product(domains, labels) if cell not in filled]
