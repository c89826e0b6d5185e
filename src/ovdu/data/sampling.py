"""Sampling each cell's pictures for training, validation and test. A cell is one class in one domain."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Literal, TypeVar

from ovdu.config import SplitSettings
from ovdu.data.catalogue import Catalogue, Picture, Sample, Side, Skipped
from ovdu.data.copies import copy_groups
from ovdu.data.pictures import examine, map_pictures
from ovdu.names import name_key

T = TypeVar("T")

_TRAIN_SHARE_WITHOUT_CLASSES = 0.6

Roles = tuple[tuple[Sample, ...], tuple[Sample, ...], tuple[Sample, ...]]
"""The training, validation and test samples."""


@dataclass(frozen=True, eq=False)
class Cell:
    """The shuffled pictures of one class in one domain, or of a whole domain where there are no classes.

    Roles that the official split does not separate share the same deque, so no picture is drawn twice.
    """

    domain: str
    label: str | None
    train: deque[Picture]
    validation: deque[Picture]
    test: deque[Picture]

    @property
    def has_official_test(self) -> bool:
        return self.test is not self.train


def shuffled_cells(catalogue: Catalogue, seed: int) -> list[Cell]:
    """Each cell is shuffled by a generator of its own, so its order does not depend on the other cells."""
    grouped: dict[tuple[str, str], list[Picture]] = defaultdict(list)
    sides: dict[str, set[Side | None]] = defaultdict(set)
    for picture in catalogue.pictures:
        grouped[picture.domain, picture.label or ""].append(picture)
        sides[picture.domain].add(picture.side)
    # Data that is all on one side, such as a hub set with only `train`, has no official split.
    is_split = len(set(chain(*sides.values()))) > 1

    cells = []
    for domain, label in sorted(grouped, key=lambda pair: (name_key(pair[0]), name_key(pair[1]))):
        # File names come first, since folders, lists, manifests and tables of the same pictures share them.
        pictures = sorted(grouped[domain, label], key=lambda each: (each.name.rpartition("/")[2], each.name))
        random.Random(f"{seed}/{name_key(domain)}/{name_key(label)}").shuffle(pictures)
        if not label:  # take from each folder in turn, so that a large folder does not crowd out the rest
            folders = defaultdict(list)
            for picture in pictures:
                folders[picture.name.rpartition("/")[0]].append(picture)
            pictures = _round_robin(folders.values())
        # With `train` and `val` alone, `val` is the only held-out side, and so it serves as the test.
        held_out = [side for side in ("test", "validation") if is_split and side in sides[domain]]
        rest = deque(picture for picture in pictures if picture.side not in held_out)
        official = (deque(picture for picture in pictures if picture.side == side) for side in held_out)
        test, validation, *_ = (*official, rest, rest)
        cells.append(Cell(domain, label or None, rest, validation, test))
    return cells


def _round_robin(groups: Iterable[Sequence[T]]) -> list[T]:
    """The first item of every group, then the second of every group, and so on."""
    numbered = chain.from_iterable(map(enumerate, groups))
    return [item for _, item in sorted(numbered, key=lambda pair: pair[0])]


def missing_cells(
    filled: Collection[tuple[str, str | None]], domains: Iterable[str]
) -> list[tuple[str, str]]:
    """The (domain, class) pairs that have no picture although another domain has that class."""
    labels = sorted({label for _, label in filled if label}, key=name_key)
    return [cell for cell in product(domains, labels) if cell not in filled]


class Sampler:
    """Samples without replacement. It decodes only the pictures that it draws, and skips exact duplicates."""

    def __init__(self, catalogue: Catalogue, seed: int) -> None:
        self.cells = shuffled_cells(catalogue, seed)
        self.skipped: list[Skipped] = []
        self._seed, self._examined = seed, catalogue.examined
        self._drawn: dict[str, Picture] = {}

    def by_class(self, seen: Collection[str], settings: SplitSettings) -> Roles:
        """Training takes the front of each cell, the test its back, and validation the front of the rest."""

        def test_size(cell: Cell) -> int:
            if settings.test_per_cell != "all":
                return settings.test_per_cell
            left_for_validation = 0 if cell.has_official_test else settings.validation_per_cell
            return len(cell.test) - min(left_for_validation, len(cell.test) // 2)

        seen_cells = [cell for cell in self.cells if cell.label in seen]
        unseen_cells = [cell for cell in self.cells if cell.label not in seen]
        train = self._take([(cell.train, settings.shots) for cell in seen_cells])
        # Unseen classes discard as many pictures, unread, so that the test is the same at any seen fraction.
        for cell in unseen_cells:
            for _ in range(min(settings.shots, len(cell.train))):
                cell.train.popleft()
        test = self._take([(cell.test, test_size(cell)) for cell in seen_cells], from_back=True)
        validation = self._take([(cell.validation, settings.validation_per_cell) for cell in seen_cells])
        # Unseen classes go last, so that a duplicate among them cannot displace a validation picture.
        test += self._take([(cell.test, test_size(cell)) for cell in unseen_cells], from_back=True)
        test_of = dict(zip(seen_cells + unseen_cells, test, strict=True))
        test = [test_of[cell] for cell in self.cells]
        return self._without_near_copies(*(list(chain(*role)) for role in (train, validation, test)))

    def by_domain(self, most: int) -> Roles:
        """For data without classes: up to `most` pictures of each domain, for training and test alone."""
        most_train, train, test = round(most * _TRAIN_SHARE_WITHOUT_CLASSES), [], []
        for cell in self.cells:
            if cell.has_official_test:
                trained, tested = self._take([(cell.train, most_train), (cell.test, most - most_train)])
                train += trained
                test += tested
                continue
            (drawn,) = self._take([(cell.train, most)])
            # Small folders run out first, so without another shuffle the test would hold large folders alone.
            random.Random(f"{self._seed}/{name_key(cell.domain)}/sides").shuffle(drawn)
            groups = copy_groups(drawn)  # the split is by group, which keeps near copies on one side
            for_training = set(sorted(set(groups))[: round(len(set(groups)) * _TRAIN_SHARE_WITHOUT_CLASSES)])
            for sample, group in zip(drawn, groups, strict=True):
                (train if group in for_training else test).append(sample)
        return self._without_near_copies(train, [], test)

    def test_only(self, per_cell: int | Literal["all"], limit: int | None) -> list[Sample]:
        """Up to `per_cell` test pictures from each cell. A `limit` on the total is shared evenly."""
        cells = self.cells
        counts = {
            each: len(each.test) if per_cell == "all" else min(per_cell, len(each.test)) for each in cells
        }
        if limit is not None:
            order = random.Random(f"{self._seed}/limit").sample(cells, len(cells))
            counts = Counter(_round_robin([cell] * min(counts[cell], limit) for cell in order)[:limit])
        # A run's test comes from the back. Without classes, only the front covers every folder.
        from_back = any(cell.label for cell in cells)
        return list(chain(*self._take([(cell.test, counts[cell]) for cell in cells], from_back=from_back)))

    def _take(
        self, wanted: list[tuple[deque[Picture], int]], *, from_back: bool = False
    ) -> list[list[Sample]]:
        """Remove that many usable pictures from each queue, or all that it has."""
        pop = deque.pop if from_back else deque.popleft
        taken: list[list[Sample]] = [[] for _ in wanted]
        # Each round is decoded in parallel, and the next round replaces the pictures that it had to skip.
        while drawn := [
            (samples, pop(queue))
            for samples, (queue, count) in zip(taken, wanted, strict=True)
            for _ in range(min(count - len(samples), len(queue)))
        ]:
            new = [picture for _, picture in drawn if picture not in self._examined]
            self._examined.update(zip(new, map_pictures(examine, new), strict=True))
            for samples, picture in drawn:
                result = self._examined[picture]
                if isinstance(result, Skipped):
                    self.skipped.append(result)
                elif original := self._drawn.get(result.sha256):
                    self.skipped.append(Skipped(result.picture.location, f"a copy of {original.name}"))
                else:
                    self._drawn[result.sha256] = result.picture
                    samples.append(result)
        return taken

    def _without_near_copies(self, *roles: list[Sample]) -> Roles:
        """Near copies of a picture stay in the first role that has one, so none leaks into a later role."""
        drawn = [(role, sample) for role, samples in enumerate(roles) for sample in samples]
        kept: tuple[list[Sample], ...] = ([], [], [])
        for (role, sample), group in zip(drawn, copy_groups(list(chain(*roles))), strict=True):
            first_role, first = drawn[group]
            if role == first_role:
                kept[role].append(sample)
            else:
                self.skipped.append(Skipped(sample.picture.location, f"a near copy of {first.name}"))
        return tuple(kept[0]), tuple(kept[1]), tuple(kept[2])
