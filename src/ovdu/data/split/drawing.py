"""Drawing the pictures that a run trains, validates and tests on, and finding them again."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, Self

from ovdu.config import SplitSettings
from ovdu.data.catalogue import Catalogue, Sample, Skipped
from ovdu.data.messages import a_few, describe_skipped, warn_of, warn_of_skipped
from ovdu.data.pictures import map_pictures
from ovdu.data.split.cells import Cell, missing_cells, shuffled_cells
from ovdu.data.split.choices import choose_forget, choose_seen, require_rivals
from ovdu.data.split.dealing import Dealer, deal_by_class, deal_by_domain, deal_test
from ovdu.data.split.record import RecordedPicture, SplitOf, SplitRecord
from ovdu.errors import OvduError
from ovdu.names import spelt_by
from ovdu.progress import warn


class Split(SplitOf[Sample]):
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
        require_rivals(catalogue.classes)
        names = catalogue.domains, catalogue.classes, catalogue.class_names
        return cls(forget, *names, spelt_by(seen, catalogue.classes), (), (), tuple(test), tuple(skipped))

    def testing_on(self, test: Iterable[Sample]) -> Self:
        fields: dict[str, Any] = vars(self) | {"test": tuple(test)}
        return type(self)(**fields)

    def record(self) -> SplitRecord:
        def recorded(sample: Sample) -> RecordedPicture:
            return RecordedPicture(sample.name, sample.domain, sample.label, sample.sha256)

        return SplitOf(**self.converted(recorded))


def restore_split(record: SplitRecord, catalogue: Catalogue) -> Split:
    """The recorded split, in the same or moved data. Its pictures decoded before, so they are only hashed."""
    by_name = {picture.name: picture for picture in catalogue.pictures}

    def refuse(problem: str, names: list[str]) -> None:
        if names:
            raise OvduError(
                f"{len(names)} of the run's {len(record.pictures)} pictures {problem}: {a_few(names)}. Give "
                "the data that the run was made from as DATA, restore those pictures, or make a new run on "
                "the data as it is now."
            )

    def found(entry: RecordedPicture) -> Sample:
        return Sample(replace(by_name[entry.name], domain=entry.domain, label=entry.label), entry.sha256)

    refuse("are missing", [entry.name for entry in record.pictures if entry.name not in by_name])
    split = Split(**record.converted(found))
    intact = map_pictures(Sample.is_intact, split.pictures)
    changed = [sample.name for sample, same in zip(split.pictures, intact, strict=True) if not same]
    refuse("have changed or cannot be read", changed)
    return split


def draw_split(catalogue: Catalogue, settings: SplitSettings, *, min_seen: int = 2) -> Split:
    """The same pictures and settings give the same split, whatever the source's format."""
    warn_of_skipped(catalogue.skipped)  # first, since it may explain a refusal
    forget = choose_forget(catalogue.domains, settings.forget)
    if {picture.side for picture in catalogue.pictures} == {"test"}:
        raise OvduError(
            "Every picture is on the data's own test side, and none of those is trained on. Give the "
            "training side too, or pass --column split=none to draw a new split from these."
        )
    cells = shuffled_cells(catalogue, settings.seed)
    dealer = Dealer(catalogue)
    if catalogue.classes:
        present = {cell.label for cell in cells}
        seen = choose_seen([label for label in catalogue.classes if label in present], settings, min_seen)
        roles = deal_by_class(dealer, cells, set(seen), settings)
    else:
        if settings.seen or settings.seen_fraction is not None:
            warn("The data has no classes, so --seen and --seen-fraction have no effect.")
        seen, roles = (), deal_by_domain(dealer, cells, settings)
    roles = dealer.keep_copies_apart(roles)
    names = catalogue.domains, catalogue.classes, catalogue.class_names
    split = Split(forget, *names, seen, *roles, (*catalogue.skipped, *dealer.skipped))
    warn_of_skipped(dealer.skipped)
    _require_enough(split, settings, min_seen)
    if split.classes:
        _warn_of_shortfalls(split, cells, settings)
    return split


def draw_test(
    catalogue: Catalogue, *, per_cell: int | Literal["all"], seed: int = 0, limit: int | None = None
) -> tuple[list[Sample], list[Skipped]]:
    """Pictures to score a model on, from the official test side where there is one."""
    dealer = Dealer(catalogue)
    samples = deal_test(dealer, shuffled_cells(catalogue, seed), per_cell, limit, seed)
    skipped = [*catalogue.skipped, *dealer.skipped]
    if not samples:
        raise OvduError(f"No test picture can be read ({describe_skipped(skipped)}). Check the data.")
    warn_of_skipped(skipped)
    return samples, skipped


def _require_enough(split: Split, settings: SplitSettings, min_seen: int) -> None:
    retained = tuple(domain for domain in split.domains if domain not in split.forget)
    choose = ", or choose other classes with --seen" if split.classes else ""
    fewer = f", or lower --shots (now {settings.shots}), which are served first" if split.classes else ""
    for domains in (*((domain,) for domain in split.forget), retained):
        if not any(sample.domain in domains for sample in split.train):
            raise OvduError(
                f"Too few pictures: {a_few(domains)} has none to train on. Add readable pictures that are "
                f"neither copies of others nor on the data's own test side{choose}."
            )
        if not any(sample.domain in domains for sample in split.test):
            raise OvduError(f"Too few pictures: {a_few(domains)} has none left to test on. Add some{fewer}.")
    trained = {sample.label for sample in split.train}
    if split.classes and len(trained) < min_seen:
        raise OvduError(
            f"Only {len(trained)} of the seen classes can be trained on, and this method needs {min_seen}. "
            "Add pictures, or choose other classes with --seen."
        )


def _warn_of_shortfalls(split: Split, cells: list[Cell], settings: SplitSettings) -> None:
    gaps = missing_cells({(cell.domain, cell.label) for cell in cells}, split.domains)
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
