"""Each cell's pictures, shuffled into the piles that a split is dealt from."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Literal

from ovdu.config import SplitSettings
from ovdu.data.catalogue import Catalogue, Picture, Sample, Side, Skipped
from ovdu.data.copies import copy_groups
from ovdu.data.pictures import examine, map_pictures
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


_TRAIN_SHARE_WITHOUT_CLASSES = 0.6

Roles = tuple[tuple[Sample, ...], tuple[Sample, ...], tuple[Sample, ...]]
"""Train, validation and test."""


class Dealer:
    """Reads only the pictures that it deals, and never deals the same bytes twice."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._examined = catalogue.examined
        self.skipped: list[Skipped] = []
        self._dealt: dict[str, Picture] = {}

    def deal(
        self, wanted: Sequence[tuple[deque[Picture], int]], *, from_back: bool = False
    ) -> list[list[Sample]]:
        """Take so many usable pictures off each pile, or all that it has."""
        take = deque.pop if from_back else deque.popleft
        hands: list[list[Sample]] = [[] for _ in wanted]
        # In rounds: a round is read in parallel, and the next replaces what it had to skip.
        while drawn := [
            (hand, take(pile))
            for hand, (pile, count) in zip(hands, wanted, strict=True)
            for _ in range(min(count - len(hand), len(pile)))
        ]:
            new = [picture for _, picture in drawn if picture not in self._examined]
            self._examined.update(zip(new, map_pictures(examine, new), strict=True))
            for hand, picture in drawn:
                result = self._examined[picture]
                if isinstance(result, Skipped):
                    self.skipped.append(result)
                elif twin := self._dealt.get(result.sha256):
                    self.skipped.append(Skipped(result.picture.location, f"a copy of {twin.name}"))
                else:
                    self._dealt[result.sha256] = result.picture
                    hand.append(result)
        return hands

    def keep_copies_apart(self, roles: Roles) -> Roles:
        """Near copies stay in the first role that has one of them, and leave the others."""
        dealt = [(role, sample) for role, samples in enumerate(roles) for sample in samples]
        kept: tuple[list[Sample], ...] = ([], [], [])
        for (role, sample), group in zip(dealt, copy_groups(list(chain(*roles))), strict=True):
            first_role, first = dealt[group]
            if role == first_role:
                kept[role].append(sample)
            else:
                self.skipped.append(Skipped(sample.picture.location, f"a near copy of {first.name}"))
        return tuple(kept[0]), tuple(kept[1]), tuple(kept[2])


def deal_by_class(dealer: Dealer, cells: list[Cell], seen: Collection[str], settings: SplitSettings) -> Roles:
    """Shots come off the front of a pile, then the test off its back, then validation off its front."""
    seen_cells = [cell for cell in cells if cell.label in seen]
    unseen_cells = [cell for cell in cells if cell.label not in seen]
    train = dealer.deal([(cell.train, settings.shots) for cell in seen_cells])
    # Unseen cells give up the same places, unread, so that the test is the same at any seen fraction.
    for cell in unseen_cells:
        for _ in range(min(settings.shots, len(cell.train))):
            cell.train.popleft()

    test = dealer.deal([(cell.test, _test_size(cell, settings)) for cell in seen_cells], from_back=True)
    validation = dealer.deal([(cell.validation, settings.validation_per_cell) for cell in seen_cells])
    # Last, so that a copy in an unseen class cannot displace a validation picture.
    test += dealer.deal([(cell.test, _test_size(cell, settings)) for cell in unseen_cells], from_back=True)
    test_of = dict(zip(seen_cells + unseen_cells, test, strict=True))
    return tuple(chain(*train)), tuple(chain(*validation)), tuple(chain(*(test_of[cell] for cell in cells)))


def _test_size(cell: Cell, settings: SplitSettings) -> int:
    if settings.test_per_cell != "all":
        return settings.test_per_cell
    left_for_validation = 0 if cell.has_official_test else settings.validation_per_cell
    return len(cell.test) - min(left_for_validation, len(cell.test) // 2)


def deal_by_domain(dealer: Dealer, cells: list[Cell], settings: SplitSettings) -> Roles:
    """For data without classes, where a cell is a whole domain."""
    most = settings.max_per_domain
    most_train = round(most * _TRAIN_SHARE_WITHOUT_CLASSES)
    train, test = [], []
    for cell in cells:
        if cell.has_official_test:
            trained, tested = dealer.deal([(cell.train, most_train), (cell.test, most - most_train)])
        else:
            (drawn,) = dealer.deal([(cell.train, most)])
            # Small folders run out first, so an unshuffled tail would hold the large ones alone.
            random.Random(f"{settings.seed}/{name_key(cell.domain)}/sides").shuffle(drawn)
            trained, tested = _cut_between_copies(drawn)
        train += trained
        test += tested
    return tuple(train), (), tuple(test)


def _cut_between_copies(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    groups = copy_groups(samples)
    firsts = sorted(set(groups))
    for_training = set(firsts[: round(len(firsts) * _TRAIN_SHARE_WITHOUT_CLASSES)])
    return (
        [sample for sample, group in zip(samples, groups, strict=True) if group in for_training],
        [sample for sample, group in zip(samples, groups, strict=True) if group not in for_training],
    )


def deal_test(
    dealer: Dealer, cells: list[Cell], per_cell: int | Literal["all"], limit: int | None, seed: int
) -> list[Sample]:
    counts = [len(cell.test) if per_cell == "all" else min(per_cell, len(cell.test)) for cell in cells]
    if limit is not None:
        counts = _share_evenly(limit, counts, random.Random(f"{seed}/limit"))
    wanted = [(cell.test, count) for cell, count in zip(cells, counts, strict=True)]
    # The back is where a run's test comes from; without classes, only the front covers every folder.
    return list(chain(*dealer.deal(wanted, from_back=any(cell.label for cell in cells))))


def _share_evenly(total: int, capacities: Sequence[int], generator: random.Random) -> list[int]:
    order = generator.sample(range(len(capacities)), len(capacities))
    turns = [(turn, index) for index in order for turn in range(min(capacities[index], total))]
    shares = Counter(index for _, index in sorted(turns, key=lambda pair: pair[0])[:total])
    return [shares[index] for index in range(len(capacities))]
