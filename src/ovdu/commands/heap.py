"""The pictures of a takedown that comes as words, or as a manifest from `sort`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ovdu.config import DEFAULT_UNLIKE
from ovdu.data.catalogue import UNSORTED, Catalogue, Sample, Skipped
from ovdu.data.messages import describe_skipped, warn_of_skipped
from ovdu.data.pictures import verify
from ovdu.data.readers.sorted_manifest import PILES, SortedManifest, list_sorted, read_sorted
from ovdu.data.readers.walk import visible_files
from ovdu.data.source import Source, read_catalogue
from ovdu.data.split.choices import choose_forget
from ovdu.domain.manifest import read_places, read_words
from ovdu.domain.piles import FORGET, RETAIN, Heap
from ovdu.domain.sorter import require_both_sides, sort_heap
from ovdu.domain.words import Words, say_the_same
from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.names import name_key, spelt_by
from ovdu.progress import note, warn
from ovdu.settings import RunSettings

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
    return samples, skipped


def is_takedown(source: Source, settings: RunSettings) -> bool:
    return bool(settings.describe or read_sorted(source.location))


def hand_in(source: Source, settings: RunSettings, sorter: Callable[[], Model]) -> Handed:
    """`--forget` names labelled domains where the data has them, and otherwise the gate."""
    source, named = source.replace(unsorted=True), "+".join(settings.forget)
    if manifest := read_sorted(source.location):
        if name_key(named) in set(PILES) - {FORGET}:
            raise OvduError(f"A manifest from sort forgets its pile '{FORGET}'. Leave out --forget.")
        heap, skipped = _read_heap(manifest, settings)
        forget, named = FORGET, "" if name_key(named) == FORGET else named
    else:
        words = Words.parse(settings.model_dump(include={"describe", "unlike"}))
        if _is_plain_heap(source, settings):
            source = source.replace(layout="heap")
        catalogue = read_catalogue(source, forget=settings.forget)
        labelled = _labelled_domains(catalogue, settings)
        samples, skipped = readable(catalogue)
        if not labelled:
            samples = [each.unsorted() for each in samples]
        heap = sort_heap(sorter(), samples, words, labelled)
        if all(place.sorted_by == "label" for place in heap.places.values()):
            warn_of_skipped(skipped)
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
    return Handed(source, heap.as_domains(forget, skipped), (forget,), heap, name)


def _read_heap(manifest: SortedManifest, settings: RunSettings) -> tuple[Heap, list[Skipped]]:
    words = read_words(manifest)
    _require_same_words(manifest, words, settings)
    if manifest.other_columns:
        note(f"The piles are those of the column domain. Not read: {', '.join(manifest.other_columns)}.")
    catalogue, lines = list_sorted(manifest)
    samples, skipped = readable(catalogue)
    places = read_places(manifest, {sample: lines[sample.name] for sample in samples})
    return Heap(places, words, is_from_manifest=True), skipped


def _require_same_words(manifest: SortedManifest, words: Words | None, settings: RunSettings) -> None:
    """Its piles and its corrections answer the words that it was sorted by, and no others."""
    has_unlike = settings.unlike != (DEFAULT_UNLIKE,) or (
        settings.describe and "unlike" in settings.model_fields_set
    )
    for key, given in (("describe", settings.describe), ("unlike", settings.unlike if has_unlike else ())):
        own = getattr(words, key, ())
        if given and not say_the_same(given, own):
            by = f"by --{key} {','.join(own)}" if own else "by words that it does not name"
            raise OvduError(
                f"{manifest.path} is already sorted, {by}, so --{key} {','.join(given)} would move no "
                "picture. Leave that out, or give the pictures' folder to sort them by the new words."
            )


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
