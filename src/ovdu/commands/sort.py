"""`sort`: label an unsorted folder by words, and write a manifest with a page to correct it in.

`unlearn` uses the same steps when it is given words, or such a manifest.
"""

import hashlib
import itertools
import json
import os
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from ovdu.commands import arguments
from ovdu.commands.arguments import absolute, takes
from ovdu.config import DEFAULT_MODEL, DEFAULT_UNLIKE
from ovdu.data.catalogue import UNSORTED, Catalogue, Sample, Skipped, describe_skipped, warn_of_skipped
from ovdu.data.listing import visible_files
from ovdu.data.pictures import verify
from ovdu.data.readers.manifest import PSEUDO_LABELS, SortedManifest, list_sorted, read_sorted
from ovdu.data.source import Source, read_catalogue
from ovdu.data.split import choose_forget
from ovdu.domain.classifier import Styles
from ovdu.domain.manifest import manifest_text, read_pseudo_labels, read_words
from ovdu.domain.sorting import (
    FORGET,
    RETAIN,
    OneSidedSortError,
    SortedPictures,
    require_both_sides,
    sort_pictures,
)
from ovdu.domain.vocabulary import Words, are_same_phrases
from ovdu.errors import OvduError
from ovdu.evaluation.metrics import Figures
from ovdu.files import leftovers, remove, write_together
from ovdu.models.devices import choose_device
from ovdu.models.loading import IN_MEMORY
from ovdu.models.model import Model
from ovdu.names import matching_choices, name_key
from ovdu.progress import note, recorded_warnings, warn
from ovdu.report.review_page import render_review_page
from ovdu.runs.folder import MANIFEST, REVIEW, held, is_as_sorted, refuse_other_files, writing_to
from ovdu.runs.run import load_model
from ovdu.settings import RunSettings, without_source

_FEWEST_PER_SIDE = 14
"""The gate needs 8 training pictures on each side, and the split holds out the rest."""

_FLAGS = ("model", "method", "forget", "keep", "general", "say", "device")
"""The settings that a printed command gives by a flag of their own."""


class Sorted(Figures):
    manifest: Path
    page: Path
    unlearn_flags: str
    """The flags that follow `ovdu unlearn MANIFEST` in the next command."""
    counts: dict[str, int]
    """How many pictures are labelled `forget`, `unsure` and `retain`."""
    styles: Styles | None
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]


@takes(arguments.Sort)
def sort(asked: arguments.Sort) -> Sorted:
    """Sort the pictures under `folder` by whether `describe` or `unlike` fits them better."""
    words, target = Words.parse({"describe": asked.describe, "unlike": asked.unlike}), absolute(asked.out)
    folder, model, device = asked.folder, asked.model, asked.device
    choose_device(device)
    if not Path(folder).expanduser().is_dir():
        raise OvduError(f"There is no folder at {folder}. Check the path.")
    require_replaceable(target)
    with held(target), recorded_warnings() as warnings:
        samples, skipped = readable(read_catalogue(Source.of(folder, layout="heap")))
        warn_of_skipped(skipped)
        loaded = load_model(model, device=device)
        # The next command names the run itself. If it named the base, it would drop the run's gates.
        given = {"model": loaded.name} | ({"device": device} if device else {})
        loaded = loaded.without_gates()
        if not loaded.readout.has_one_embedding:
            note(f"'{loaded.name}' {loaded.readout.manner}, so {DEFAULT_MODEL} does the sorting.")
            loaded = load_model(DEFAULT_MODEL, device=device)
        pictures = sort_pictures(loaded, samples, words)
        require_replaceable(target)
        write_sorted(target, pictures, given)
    try:
        require_both_sides(pictures)
    except OneSidedSortError as error:
        raise OvduError(f"{error} Look at {target / REVIEW}") from error
    return Sorted(
        manifest=target / MANIFEST,
        page=target / REVIEW,
        unlearn_flags=unlearn_flags(given),
        counts=pictures.counts,
        styles=pictures.styles,
        skipped=tuple(skipped),
        warnings=tuple(warnings),
    )


class SortedData(NamedTuple):
    """The data of a takedown that came as words, or as a manifest from `sort`."""

    source: Source
    catalogue: Catalogue
    """What the split is drawn from."""
    forget: tuple[str, ...]
    pictures: SortedPictures
    name: str
    """The takedown's name."""


def readable(catalogue: Catalogue) -> tuple[list[Sample], list[Skipped]]:
    samples, unreadable = verify(catalogue.pictures)
    skipped = [*catalogue.skipped, *unreadable]
    if not samples:
        raise OvduError(f"No picture can be read ({describe_skipped(skipped)}). Check the data.")
    return samples, skipped


def is_takedown(source: Source, settings: RunSettings) -> bool:
    return bool(settings.describe or read_sorted(source.location))


def read_takedown(source: Source, settings: RunSettings, sorter: Callable[[], Model]) -> SortedData:
    """Read a manifest, or sort the data by words.

    `--forget` names domains if the data has labelled ones, and otherwise it names the takedown.
    """
    source, named = source.replace(unsorted=True), "+".join(settings.forget)
    if manifest := read_sorted(source.location):
        if name_key(named) in set(PSEUDO_LABELS) - {FORGET}:
            raise OvduError(f"A manifest from sort forgets its label '{FORGET}'. Leave out --forget.")
        pictures, skipped = _read_manifest(manifest, settings)
        forget, named = FORGET, "" if name_key(named) == FORGET else named
    else:
        words = Words.parse(settings.model_dump(include={"describe", "unlike"}))
        if _is_unsorted_folder(source, settings):
            source = source.replace(layout="heap")
        catalogue = read_catalogue(source, forget=settings.forget)
        labelled = _labelled_domains(catalogue, settings)
        samples, skipped = readable(catalogue)
        if not labelled:
            samples = [each.unsorted() for each in samples]
        pictures = sort_pictures(sorter(), samples, words, labelled)
        if all(each.sorted_by == "label" for each in pictures.labels.values()):
            warn_of_skipped(skipped)
            return SortedData(source, catalogue, labelled, pictures, "+".join(labelled))
        forget = named or "+".join(words.describe)
        forget = FORGET if name_key(forget) in PSEUDO_LABELS else forget
    require_both_sides(pictures, _FEWEST_PER_SIDE)
    if by_words := sum(each.sorted_by == "words" for each in pictures.labels.values()):
        note(
            f"Words sorted {by_words} of the {len(pictures.labels)} pictures, so these figures measure "
            "agreement with the words' own answers, and not with true labels."
        )
    name = named or "+".join(pictures.words.describe if pictures.words else (FORGET,))
    return SortedData(source, pictures.as_domains(forget, skipped), (forget,), pictures, name)


def _read_manifest(manifest: SortedManifest, settings: RunSettings) -> tuple[SortedPictures, list[Skipped]]:
    words = read_words(manifest)
    _require_same_words(manifest, words, settings)
    if manifest.other_columns:
        note(f"The labels are those of the column domain. Not read: {', '.join(manifest.other_columns)}.")
    catalogue, lines = list_sorted(manifest)
    samples, skipped = readable(catalogue)
    labels = read_pseudo_labels(manifest, {sample: lines[sample.name] for sample in samples})
    return SortedPictures(labels, words, is_from_manifest=True), skipped


def _require_same_words(manifest: SortedManifest, words: Words | None, settings: RunSettings) -> None:
    """A manifest's labels and corrections hold only for the words that it was sorted by."""
    has_unlike = settings.unlike != (DEFAULT_UNLIKE,) or (
        settings.describe and "unlike" in settings.model_fields_set
    )
    for key, given in (("describe", settings.describe), ("unlike", settings.unlike if has_unlike else ())):
        own = getattr(words, key, ())
        if given and not are_same_phrases(given, own):
            by = f"by --{key} {','.join(own)}" if own else "by words that it does not name"
            raise OvduError(
                f"{manifest.path} is already sorted, {by}, so --{key} {','.join(given)} would move no "
                "picture. Leave that out, or give the pictures' folder to sort them by the new words."
            )


def _is_unsorted_folder(source: Source, settings: RunSettings) -> bool:
    """Whether the data is a folder of pictures in which no subfolder is one of the domains to forget."""
    if source.layout or not (source.location and Path(source.location).is_dir()):
        return False
    folders = dict(visible_files(Path(source.location), []))
    if any(name.endswith((".parquet", ".arrow")) for names in folders.values() for name in names):
        return False
    if matching_choices(settings.forget, (folder.name for folder in list(folders)[1:])):
        return False
    if settings.forget and len(folders) > 1:
        warn(f"No folder is called '{settings.forget[0]}', so words alone sort the pictures.")
    return True


def _labelled_domains(catalogue: Catalogue, settings: RunSettings) -> tuple[str, ...]:
    domains = [name for name in catalogue.domains if name != UNSORTED]
    forget = settings.forget or matching_choices([FORGET], domains)
    if not (forget and domains) or (len(catalogue.domains) == 1 and not matching_choices(forget, domains)):
        return ()
    return choose_forget(catalogue.domains if len(domains) > 1 else (*domains, RETAIN), forget)


def require_replaceable(folder: Path) -> None:
    """Accept only a new folder, or that of an earlier sort whose manifest nobody has corrected."""
    with writing_to(folder):
        refuse_other_files(folder, {MANIFEST, REVIEW, *(path.name for path in leftovers(folder))})
        if not is_as_sorted(folder):
            changed = folder / (MANIFEST if (folder / MANIFEST).exists() else REVIEW)
            raise OvduError(
                f"{changed} was changed after it was written, and sorting again would lose that. "
                "Choose another --out."
            )


def write_sorted(folder: Path, pictures: SortedPictures, given: Mapping[str, Any]) -> None:
    """`given` are the user's settings, which the page obeys and its command repeats."""
    manifest = manifest_text(pictures).encode()
    sha256, with_pictures = hashlib.sha256(manifest).hexdigest(), given.get("page_pictures", True)
    page = render_review_page(pictures, folder, sha256, unlearn_flags(given), with_pictures=with_pictures)
    with writing_to(folder):
        remove(*leftovers(folder, MANIFEST), *leftovers(folder, REVIEW))
        write_together({folder / MANIFEST: manifest, folder / REVIEW: page})


def write_beside(run: Path, pictures: SortedPictures, given: Mapping[str, Any]) -> Path:
    """Keep the sort of a failed run next to its folder, which is removed. Returns the review page."""
    for number in itertools.count(1):
        folder = run.with_name(f"{run.name}-review{number if number > 1 else ''}")
        with suppress(OvduError):
            if os.path.lexists(folder):
                require_replaceable(folder)
            break
    write_sorted(folder, pictures, given)
    return folder / REVIEW


def unlearn_flags(given: Mapping[str, Any]) -> str:
    """The flags for each `given` setting that the manifest does not hold itself."""
    settings = {key: value for key, value in without_source(given).items() if key not in Words.model_fields}
    if settings.get("model") == IN_MEMORY:  # the command must fail until the user names it
        settings["model"] = "MODEL"
    elif settings.get("model") == DEFAULT_MODEL:
        del settings["model"]
    return shlex.join([*(word for item in settings.items() for word in _typed(*item)), "--out", "RUN"])


def _typed(key: str, value: Any) -> list[str]:
    """Use a setting's own flag only where that would parse the value unchanged, and otherwise `--set`."""
    if key in _FLAGS and isinstance(value, str):
        return [f"--{key}", value]
    if key in _FLAGS and value and not any("," in each or each.startswith("@") for each in value):
        return [word for each in value for word in (f"--{key}", each)]
    as_toml = json.dumps(to_jsonable_python(value), ensure_ascii=False, separators=(", ", " = "))
    return ["--set", f"{key}={'none' if value is None else value if isinstance(value, str) else as_toml}"]
