"""What a source holds, found by reading every picture and loading no model."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from ovdu.data.catalogue import Sample, Skipped
from ovdu.data.copies import copy_groups
from ovdu.data.pictures import verify
from ovdu.data.sampling import missing_cells
from ovdu.data.source import Source, read_catalogue
from ovdu.progress import recorded_warnings


class Inspection(BaseModel):
    """Every count is of usable pictures, copies included."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    domains: tuple[str, ...]
    classes: tuple[str, ...]
    class_names: dict[str, str]
    images: int
    by_domain: dict[str, int]
    by_side: dict[str, int]
    """Pictures on each side of the data's own split; empty if it has none."""
    counts: dict[str, dict[str, int]]
    """Domain, then class, with a zero for each gap."""
    gaps: tuple[tuple[str, str], ...]
    """Each (domain, class) that has no picture although another domain has that class."""
    duplicates: tuple[tuple[str, ...], ...]
    """Groups of byte-identical pictures, by name."""
    near_copies: tuple[tuple[str, ...], ...]
    """Groups of the same picture in other bytes, as when it was encoded again or resized."""
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]


def inspect_data(data: str | Path | Mapping[str, str | Path] | None = None, **options: Any) -> Inspection:
    """`options` are `layout`, `class_names` and `columns`."""
    with recorded_warnings() as warnings:
        catalogue = read_catalogue(Source.of(data, **options))
        samples, unreadable = verify(catalogue.pictures)
    distinct = list({sample.sha256: sample for sample in samples}.values())
    cells = Counter((sample.domain, sample.label) for sample in samples)
    domains = Counter(sample.domain for sample in samples)
    return Inspection(
        domains=catalogue.domains,
        classes=catalogue.classes,
        class_names=dict(catalogue.class_names),
        images=len(samples),
        by_domain={domain: domains[domain] for domain in catalogue.domains},
        by_side=Counter(sample.picture.side for sample in samples if sample.picture.side),
        counts={
            domain: {label: cells[domain, label] for label in catalogue.classes}
            for domain in catalogue.domains
        },
        gaps=tuple(missing_cells(cells, catalogue.domains)),
        duplicates=_groups(samples, [sample.sha256 for sample in samples]),
        near_copies=_groups(distinct, copy_groups(distinct)),
        skipped=(*catalogue.skipped, *unreadable),
        warnings=tuple(warnings),
    )


def _groups(samples: Sequence[Sample], keys: Sequence[object]) -> tuple[tuple[str, ...], ...]:
    names = defaultdict(list)
    for sample, key in zip(samples, keys, strict=True):
        names[key].append(sample.name)
    return tuple(tuple(group) for group in names.values() if len(group) > 1)
