"""Drawing the pictures that a run trains, validates and tests on."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, Self

from ovdu.config import SplitSettings
from ovdu.data.catalogue import Catalogue, Sample, Skipped
from ovdu.data.messages import a_few, describe_skipped, warn_of, warn_of_skipped
from ovdu.data.split.cells import Cell, missing_cells, shuffled_cells
from ovdu.data.split.choices import choose_forget, choose_seen
from ovdu.data.split.dealing import Dealer, deal_by_class, deal_by_domain, deal_test
from ovdu.data.split.record import RecordedPicture, SplitRecord, find_recorded
from ovdu.errors import OvduError
from ovdu.names import spelt_by
from ovdu.progress import warn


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

    @classmethod
    def for_scoring(
        cls,
        catalogue: Catalogue,
        test: Iterable[Sample],
        skipped: Iterable[Skipped],
        *,
        forget: tuple[str, ...],
        seen: Iterable[str],
    ) -> Self:
        """Test pictures alone. `seen` may be the classes of a run on other data."""
        return cls(
            forget=forget,
            domains=catalogue.domains,
            classes=catalogue.classes,
            class_names=catalogue.class_names,
            seen=spelt_by(seen, catalogue.classes),
            train=(),
            validation=(),
            test=tuple(test),
            skipped=tuple(skipped),
        )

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
    """The same pictures and settings give the same split, whatever the source's format."""
    forget = choose_forget(catalogue.domains, settings.forget)
    cells = shuffled_cells(catalogue, settings.seed)
    dealer = Dealer(catalogue.examined)
    if catalogue.classes:
        with_pictures = {cell.label for cell in cells}
        seen = choose_seen(
            [label for label in catalogue.classes if label in with_pictures], settings, min_seen
        )
        train, validation, test = deal_by_class(dealer, cells, set(seen), settings)
    else:
        if settings.seen or settings.seen_fraction is not None:
            warn("The data has no classes, so --seen and --seen-fraction have no effect.")
        seen = ()
        train, validation, test = deal_by_domain(dealer, cells, settings)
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
    dealer = Dealer(catalogue.examined)
    samples = deal_test(dealer, shuffled_cells(catalogue, seed), per_cell, limit, seed)
    skipped = [*catalogue.skipped, *dealer.skipped]
    if not samples:
        raise OvduError(f"No test picture can be read ({describe_skipped(skipped)}). Check the data.")
    warn_of_skipped(skipped)
    return samples, skipped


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
