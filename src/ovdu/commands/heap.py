"""The pictures of a takedown that comes as words, or as a manifest from `sort`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ovdu.data.catalogue import UNSORTED, Catalogue, Sample, Skipped
from ovdu.data.messages import describe_skipped, warn_of_skipped
from ovdu.data.pictures import verify
from ovdu.data.readers.walk import visible_files
from ovdu.data.source import Source, read_catalogue
from ovdu.data.split.choices import choose_forget
from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.names import name_key, spelt_by
from ovdu.progress import note, warn
from ovdu.settings import RunSettings
from ovdu.sorting.manifest import read_heap, sorted_rows
from ovdu.sorting.piles import FORGET, PILES, RETAIN, Heap
from ovdu.sorting.sorter import require_both_sides, sort_heap
from ovdu.sorting.words import Words

_FEWEST = 14
"""On each side: the gate's 8 for training, and the rest for the test."""


class Handed(NamedTuple):
    source: Source
    catalogue: Catalogue
    """What the split is drawn from."""
    forget: tuple[str, ...]
    heap: Heap
    name: str
    """The gate's."""


def readable(catalogue: Catalogue) -> tuple[list[Sample], list[Skipped]]:
    samples, unreadable = verify(catalogue.pictures)
    skipped = [*catalogue.skipped, *unreadable]
    if not samples:
        raise OvduError(f"No picture can be read ({describe_skipped(skipped)}). Check the data.")
    warn_of_skipped(skipped)
    return samples, skipped


def is_takedown(source: Source, settings: RunSettings) -> bool:
    return bool(settings.describe or sorted_rows(source.location))


def hand_in(source: Source, settings: RunSettings, sorter: Callable[[], Model]) -> Handed:
    """`--forget` names labelled domains where the data has them, and otherwise the gate."""
    source, named = source.replace(unsorted=True), "+".join(settings.forget)
    words = Words.parse(settings.model_dump(include={"describe", "unlike"})) if settings.describe else None
    if rows := sorted_rows(source.location):
        if name_key(named) in set(PILES) - {FORGET}:
            raise OvduError(f"A manifest from sort forgets its pile '{FORGET}'. Leave out --forget.")
        catalogue = read_catalogue(source)
        heap = read_heap(rows, readable(catalogue)[0], str(source.location))
        heap = Heap(heap.places, words or heap.words)
        forget, named = FORGET, "" if name_key(named) == FORGET else named
    else:
        assert words
        if _is_plain_heap(source, settings):
            source = source.replace(layout="heap")
        catalogue = read_catalogue(source, forget=settings.forget)
        labelled = _labelled_domains(catalogue, settings)
        samples = readable(catalogue)[0]
        if not labelled:
            samples = [each.unsorted() for each in samples]
        heap = sort_heap(sorter(), samples, words, labelled)
        if all(place.sorted_by == "label" for place in heap.places.values()):
            return Handed(source, catalogue, labelled, heap, "+".join(labelled))
        forget = named or "+".join(words.describe)
        forget = FORGET if name_key(forget) in PILES else forget
    require_both_sides(heap, _FEWEST)
    if by_words := sum(place.sorted_by == "words" for place in heap.places.values()):
        note(
            f"Words sorted {by_words} of the {len(heap.places)} pictures, so these figures measure agreement "
            "with the words' own answers, and not with true labels."
        )
    name = named or "+".join(heap.words.describe if heap.words else (FORGET,))
    return Handed(source, heap.as_domains(catalogue, forget), (forget,), heap, name)


def _is_plain_heap(source: Source, settings: RunSettings) -> bool:
    """A folder of pictures, in which no subfolder is one of the domains to forget."""
    if source.layout or not (source.location and Path(source.location).is_dir()):
        return False
    folders = dict(visible_files(Path(source.location), []))
    if any(name.endswith((".parquet", ".arrow")) for names in folders.values() for name in names):
        return False
    if spelt_by(settings.forget, (folder.name for folder in list(folders)[1:])):
        return False
    if settings.forget and len(folders) > 1:
        warn(f"No folder is called '{settings.forget[0]}', so words alone sort the pictures.")
    return True


def _labelled_domains(catalogue: Catalogue, settings: RunSettings) -> tuple[str, ...]:
    domains = [name for name in catalogue.domains if name != UNSORTED]
    forget = settings.forget or spelt_by([FORGET], domains)
    if not (forget and domains) or (len(catalogue.domains) == 1 and not spelt_by(forget, domains)):
        return ()
    return choose_forget(catalogue.domains if len(domains) > 1 else (*domains, RETAIN), forget)
