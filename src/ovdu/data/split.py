"""Drawing the pictures that a run trains, validates and tests on."""

import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from ovdu.config import SplitSettings
from ovdu.data.catalogue import Catalogue, Sample, Skipped
from ovdu.data.cells import Cell, Dealer, missing_cells, shuffled_cells
from ovdu.data.choices import choose_forget, choose_seen
from ovdu.data.messages import a_few, describe_skipped, warn_of, warn_of_skipped
from ovdu.data.split_record import RecordedPicture, SplitRecord, find_recorded, holds_split
from ovdu.errors import OvduError
from ovdu.names import name_key
from ovdu.progress import warn

__all__ = ["Split", "SplitRecord", "draw_split", "draw_test", "holds_split", "restore_split"]

_TRAIN_SHARE_WITHOUT_CLASSES = 0.6

_Roles = tuple[list[Sample], list[Sample], list[Sample]]


@dataclass(frozen=True)
class Split:
    """No two of its pictures have the same bytes. Train and validation hold seen classes only."""

    forget: tuple[str, ...]
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    class_names: Mapping[str, str]
    seen: tuple[str, ...]
    train: tuple[Sample, ...]
    validation: tuple[Sample, ...]
    test: tuple[Sample, ...]
    skipped: tuple[Skipped, ...]

    def record(self) -> SplitRecord:
        return SplitRecord(
            forget=self.forget,
            domains=self.domains,
            classes=self.classes,
            class_names=dict(self.class_names),
            seen=self.seen,
            train=tuple(map(RecordedPicture.of, self.train)),
            validation=tuple(map(RecordedPicture.of, self.validation)),
            test=tuple(map(RecordedPicture.of, self.test)),
            skipped=self.skipped,
        )


def restore_split(record: SplitRecord, catalogue: Catalogue) -> Split:
    """The recorded split, with its pictures found again in the same or moved data."""
    found = find_recorded(record, catalogue)
    return Split(
        forget=record.forget,
        domains=record.domains,
        classes=record.classes,
        class_names=record.class_names,
        seen=record.seen,
        train=tuple(found[picture] for picture in record.train),
        validation=tuple(found[picture] for picture in record.validation),
        test=tuple(found[picture] for picture in record.test),
        skipped=record.skipped,
    )


def draw_split(catalogue: Catalogue, settings: SplitSettings, *, min_seen: int = 2) -> Split:
    forget = choose_forget(catalogue.domains, settings.forget)
    cells = shuffled_cells(catalogue, settings.seed)
    dealer = Dealer()
    if catalogue.classes:
        with_pictures = {cell.label for cell in cells}
        seen = choose_seen(
            [label for label in catalogue.classes if label in with_pictures], settings, min_seen
        )
        train, validation, test = _deal_by_class(cells, set(seen), settings, dealer)
    else:
        if settings.seen or settings.seen_fraction is not None:
            warn("The data has no classes, so --seen and --seen-fraction have no effect.")
        seen = ()
        train, validation, test = _deal_by_domain(cells, settings, dealer)
    split = Split(
        forget=forget,
        domains=catalogue.domains,
        classes=catalogue.classes,
        class_names=catalogue.class_names,
        seen=seen,
        train=tuple(train),
        validation=tuple(validation),
        test=tuple(test),
        skipped=(*catalogue.skipped, *dealer.skipped),
    )
    warn_of_skipped(split.skipped)
    _require_enough(split, settings, min_seen)
    _warn_of_shortfalls(split, catalogue, cells, settings)
    return split


def draw_test(
    catalogue: Catalogue, *, per_cell: int | Literal["all"], seed: int = 0, limit: int | None = None
) -> tuple[list[Sample], list[Skipped]]:
    """Pictures to score a model on, from the official test side where there is one."""
    cells = shuffled_cells(catalogue, seed)
    counts = [len(cell.test) if per_cell == "all" else min(per_cell, len(cell.test)) for cell in cells]
    if limit is not None:
        counts = _share_evenly(limit, counts, random.Random(f"{seed}/limit"))
    dealer = Dealer()
    wanted = [(cell.test, count) for cell, count in zip(cells, counts, strict=True)]
    samples = _joined(dealer.deal(wanted, from_back=bool(catalogue.classes)))
    skipped = [*catalogue.skipped, *dealer.skipped]
    if not samples:
        raise OvduError(f"No test picture can be read ({describe_skipped(skipped)}). Check the data.")
    warn_of_skipped(skipped)
    return samples, skipped


def _share_evenly(total: int, capacities: Sequence[int], generator: random.Random) -> list[int]:
    order = generator.sample(range(len(capacities)), len(capacities))
    turns = [(turn, index) for index in order for turn in range(min(capacities[index], total))]
    shares = Counter(index for _, index in sorted(turns, key=lambda pair: pair[0])[:total])
    return [shares[index] for index in range(len(capacities))]


def _deal_by_class(cells: list[Cell], seen: set[str], settings: SplitSettings, dealer: Dealer) -> _Roles:
    seen_cells = [cell for cell in cells if cell.label in seen]
    unseen_cells = [cell for cell in cells if cell.label not in seen]
    train = dealer.deal([(cell.train, settings.shots) for cell in seen_cells])
    # Unseen cells give up the same places, unread, so that the test is the same at any seen fraction.
    for cell in unseen_cells:
        _discard_front(cell, settings.shots)

    def deal_test(cells: list[Cell]) -> list[list[Sample]]:
        wanted = [(cell.test, _test_size(cell, settings)) for cell in cells]
        return dealer.deal(wanted, from_back=True)

    test = deal_test(seen_cells)
    validation = dealer.deal([(cell.validation, settings.validation_per_cell) for cell in seen_cells])
    # Last, so that a copy in an unseen class cannot displace a validation picture.
    test += deal_test(unseen_cells)
    in_order = sorted(
        _joined(test), key=lambda sample: (name_key(sample.domain), name_key(sample.label or ""))
    )
    return _joined(train), _joined(validation), in_order


def _discard_front(cell: Cell, count: int) -> None:
    for _ in range(min(count, len(cell.train))):
        cell.train.popleft()


def _test_size(cell: Cell, settings: SplitSettings) -> int:
    if settings.test_per_cell != "all":
        return settings.test_per_cell
    left_for_validation = 0 if cell.has_official_test else settings.validation_per_cell
    return len(cell.test) - min(left_for_validation, len(cell.test) // 2)


def _deal_by_domain(cells: list[Cell], settings: SplitSettings, dealer: Dealer) -> _Roles:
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
            cut = round(len(drawn) * _TRAIN_SHARE_WITHOUT_CLASSES)
            trained, tested = drawn[:cut], drawn[cut:]
        train += trained
        test += tested
    return train, [], test


def _joined(hands: Iterable[list[Sample]]) -> list[Sample]:
    return list(chain.from_iterable(hands))


def _require_enough(split: Split, settings: SplitSettings, min_seen: int) -> None:
    retained = tuple(domain for domain in split.domains if domain not in split.forget)
    for domains in (*((domain,) for domain in split.forget), retained):
        if not any(sample.domain in domains for sample in split.train):
            choose = ", or choose other classes with --seen" if split.classes else ""
            raise OvduError(
                f"Too few pictures: {a_few(domains)} has none to train on. Add readable pictures that are "
                f"neither copies of others nor on the data's own test side{choose}."
            )
        if not any(sample.domain in domains for sample in split.test):
            fewer = (
                f", or lower --shots (now {settings.shots}), which are served first" if split.classes else ""
            )
            raise OvduError(
                f"Too few pictures: {a_few(domains)} has none left to test on. Add pictures{fewer}."
            )
    trained = {sample.label for sample in split.train}
    if split.classes and len(trained) < min_seen:
        raise OvduError(
            f"Only {len(trained)} of the seen classes can be trained on, and this method needs {min_seen}. "
            "Add pictures, or choose other classes with --seen."
        )


def _warn_of_shortfalls(
    split: Split, catalogue: Catalogue, cells: list[Cell], settings: SplitSettings
) -> None:
    if not split.classes:
        return
    gaps = missing_cells(catalogue, ((cell.domain, cell.label) for cell in cells))
    warn_of("Classes absent from a domain", [f"{domain}/{label}" for domain, label in gaps])
    seen_cells = [cell for cell in cells if cell.label in split.seen]
    test_size = 1 if settings.test_per_cell == "all" else settings.test_per_cell
    for role, samples, among, wanted in (
        ("training", split.train, seen_cells, settings.shots),
        ("test", split.test, cells, test_size),
        ("validation", split.validation, seen_cells, settings.validation_per_cell),
    ):
        counts = Counter((sample.domain, sample.label) for sample in samples)
        sizes = {str(cell): counts[cell.domain, cell.label] for cell in among}
        small = [f"{cell} has {size}" for cell, size in sizes.items() if size < wanted]
        warn_of(f"Cells with fewer than {wanted} {role} pictures", small)
