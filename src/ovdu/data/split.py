"""The split of a run: drawing its training, validation and test pictures, and finding them again later."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_HALF_UP, Decimal
from typing import Any, Generic, Literal, Self, TypeVar

from ovdu.config import SplitSettings
from ovdu.data.catalogue import Catalogue, Sample, Skipped, describe_skipped, warn_of_skipped
from ovdu.data.pictures import map_pictures
from ovdu.data.sampling import Cell, Sampler, missing_cells
from ovdu.errors import OvduError, a_few
from ovdu.names import match_name, matching_choices
from ovdu.progress import warn, warn_of

P = TypeVar("P")

DEFAULT_SEEN_FRACTION = 0.5


@dataclass(frozen=True)
class SplitOf(Generic[P]):
    """No picture comes twice, no two roles share near copies, and only the test has unseen classes."""

    forget: tuple[str, ...]
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    class_names: Mapping[str, str]
    seen: tuple[str, ...]
    train: tuple[P, ...]
    validation: tuple[P, ...]
    test: tuple[P, ...]
    skipped: tuple[Skipped, ...]

    @property
    def pictures(self) -> tuple[P, ...]:
        return self.train + self.validation + self.test

    def converted(self, convert: Callable[[P], object]) -> dict[str, Any]:
        """The fields of this split, with `convert` applied to each picture."""
        roles = {"train": self.train, "validation": self.validation, "test": self.test}
        return vars(self) | {role: tuple(map(convert, pictures)) for role, pictures in roles.items()}


@dataclass(frozen=True)
class RecordedPicture:
    name: str
    domain: str
    label: str | None
    sha256: str


SplitRecord = SplitOf[RecordedPicture]
"""A split as `run.json` stores it."""


def holds_split(record: SplitRecord, catalogue: Catalogue) -> bool:
    """Whether this is the run's own data, judged by names alone.

    Most of the pictures are enough. Data that lost a few should be reported as incomplete, not taken
    for a new set and scored on the run's own training pictures.
    """
    present = {(picture.name, picture.domain) for picture in catalogue.pictures}
    found = sum((picture.name, picture.domain) in present for picture in record.pictures)
    return 2 * found > len(record.pictures)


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
        """A split with test pictures alone. `seen` may be the classes of a run on other data."""
        require_two_classes(catalogue.classes)
        names = catalogue.domains, catalogue.classes, catalogue.class_names
        return cls(
            forget, *names, matching_choices(seen, catalogue.classes), (), (), tuple(test), tuple(skipped)
        )

    def testing_on(self, test: Iterable[Sample]) -> Self:
        fields: dict[str, Any] = vars(self) | {"test": tuple(test)}
        return type(self)(**fields)

    def record(self) -> SplitRecord:
        def recorded(sample: Sample) -> RecordedPicture:
            return RecordedPicture(sample.name, sample.domain, sample.label, sample.sha256)

        return SplitOf(**self.converted(recorded))


def restore_split(record: SplitRecord, catalogue: Catalogue) -> Split:
    """Find a recorded split in the same or moved data. Equal hashes show that its pictures still decode."""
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
    warn_of_skipped(catalogue.skipped)  # this comes first, since it may explain an error below
    forget = choose_forget(catalogue.domains, settings.forget)
    if {picture.side for picture in catalogue.pictures} == {"test"}:
        raise OvduError(
            "Every picture is on the data's own test side, and none of those is trained on. Give the "
            "training side too, or pass --column split=none to draw a new split from these."
        )
    sampler = Sampler(catalogue, settings.seed)
    if catalogue.classes:
        present = {cell.label for cell in sampler.cells}
        seen = _choose_seen([label for label in catalogue.classes if label in present], settings, min_seen)
        roles = sampler.by_class(set(seen), settings)
    else:
        if settings.seen or settings.seen_fraction is not None:
            warn("The data has no classes, so --seen and --seen-fraction have no effect.")
        seen, roles = (), sampler.by_domain(settings.max_per_domain)
    names = catalogue.domains, catalogue.classes, catalogue.class_names
    split = Split(forget, *names, seen, *roles, (*catalogue.skipped, *sampler.skipped))
    warn_of_skipped(sampler.skipped)
    _require_enough(split, settings, min_seen)
    if split.classes:
        _warn_of_shortfalls(split, sampler.cells, settings)
    return split


def draw_test(
    catalogue: Catalogue, *, per_cell: int | Literal["all"], seed: int = 0, limit: int | None = None
) -> tuple[list[Sample], list[Skipped]]:
    """Pictures to score a model on, from the official test side where there is one."""
    sampler = Sampler(catalogue, seed)
    samples = sampler.test_only(per_cell, limit)
    skipped = [*catalogue.skipped, *sampler.skipped]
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
        sizes = {f"{cell.domain}/{cell.label}": counts[cell.domain, cell.label] for cell in among}
        small = [f"{cell} has {size}" for cell, size in sizes.items() if size < wanted]
        warn_of(f"Cells with fewer than {wanted} {role} pictures", small)


def choose_forget(domains: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """The domains that `names` match. At least one domain must be forgotten, and one retained."""
    if len(domains) == 1:
        raise OvduError(
            f"The data has one domain, '{domains[0]}', and unlearning needs one to forget and one to keep. "
            "Add a folder for each domain, or name a table's domain column with --column domain=NAME."
        )
    if not names:
        raise OvduError(f"Name a domain to forget with --forget. The data has: {', '.join(domains)}.")
    forget = tuple(dict.fromkeys(match_name("domain", name, domains) for name in names))
    if len(forget) == len(domains):
        raise OvduError(
            f"--forget names every domain ({', '.join(domains)}), so nothing is left to retain. "
            "Leave one out, or add pictures of a domain to keep."
        )
    return forget


def require_two_classes(classes: Sequence[str]) -> None:
    if len(classes) == 1:
        raise OvduError(
            f"The data has one class, '{classes[0]}', so every answer would be right. Give a folder for each "
            "class, or a manifest with each picture's path and class."
        )


def _choose_seen(classes: Sequence[str], settings: SplitSettings, min_seen: int) -> tuple[str, ...]:
    """The classes that training may see. For one seed, a smaller fraction gives a subset of a larger one."""
    if settings.seen and settings.seen_fraction is not None:
        raise OvduError("--seen and --seen-fraction both choose the seen classes. Give only one of them.")
    if settings.seen:
        seen = {match_name("class", name, classes) for name in settings.seen}
        remedy = "Name more with --seen"
    else:
        shuffled = list(classes)
        random.Random(f"{settings.seed}/classes").shuffle(shuffled)
        seen = set(shuffled[: _seen_count(len(classes), settings.seen_fraction)])
        remedy = "Raise --seen-fraction"
    if len(seen) < min_seen:
        if len(classes) < min_seen:
            remedy = "Add classes to the data"
        raise OvduError(
            f"Training would see {len(seen)} of {len(classes)} classes, and this method needs at least "
            f"{min_seen} seen classes. {remedy}."
        )
    return tuple(label for label in classes if label in seen)


def _seen_count(classes: int, fraction: float | None) -> int:
    if fraction is None:
        return max(2, _seen_count(classes, DEFAULT_SEEN_FRACTION))
    # Round half up in decimal arithmetic, since 0.58 × 25 falls just short of 14.5 in binary.
    return int((Decimal(str(fraction)) * classes).to_integral_value(ROUND_HALF_UP))
