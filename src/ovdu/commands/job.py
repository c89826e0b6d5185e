"""A job is a run that is ready to start: every setting is resolved, and every picture is drawn."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress, count
from pathlib import Path
from typing import Any

from ovdu.commands.sort import SortedData, is_takedown, read_takedown
from ovdu.config import DEFAULT_MODEL, MethodSettings
from ovdu.data.catalogue import Catalogue, Sample, warn_of_skipped
from ovdu.data.copies import copy_groups
from ovdu.data.pictures import loose_pictures, verify
from ovdu.data.source import read_catalogue
from ovdu.data.split import Split, choose_forget, draw_split
from ovdu.domain.sorting import FORGET, SortedPictures
from ovdu.errors import OvduError
from ovdu.evaluation.comparison import GeneralSet, draw_general
from ovdu.evaluation.evidence import FEWEST
from ovdu.examples import Examples, Takedown
from ovdu.methods.gate.ledger import holds_gate
from ovdu.methods.registry import Method, MethodFunction
from ovdu.methods.training.selection import Search, held_out_classes, require_selectable
from ovdu.models.devices import choose_device
from ovdu.models.loading import IN_MEMORY, locate
from ovdu.models.model import Model
from ovdu.progress import note, recorded_notes, recorded_warnings, warn
from ovdu.runs.run import Run, base_and_start, load_model, origin_of
from ovdu.settings import Request, RunSettings


@dataclass(frozen=True)
class Job(Request):
    split: Split
    train: Examples
    validation: Examples
    general: tuple[GeneralSet, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    sorted_pictures: SortedPictures | None
    """Every picture with its pseudo-label, if words or a manifest sorted them."""
    parent: Run | None
    """The run that the model comes from."""

    @property
    def search(self) -> Search:
        held_out = held_out_classes(self.train) if self.settings.hold_out_classes else []
        return Search.of(self.method_settings, self.settings.preset, held_out)

    def method_settings_for(self, model: Model) -> MethodSettings:
        """These are what a run stores, because `auto` may stand for other values in a later release."""
        return self.method_settings.for_model(model)


def prepare_job(values: Mapping[str, Any], function: MethodFunction | None = None) -> Job:
    """A job from flat settings, which is the form in which another process is sent one."""
    return draw_job(Request.parse(values, function))


def draw_job(
    request: Request, read: Callable[..., Catalogue] = read_catalogue, load: Callable[[], Model] | None = None
) -> Job:
    """Draw the pictures, and check all that can be checked before the long work.

    A sweep passes a `read` that lists each source once. `load` returns the model, if that is needed early.
    """
    source, settings, method = request.source, request.settings, request.method
    choose_device(settings.device)
    name = settings.model if settings.model == IN_MEMORY else locate(settings.model)
    model = cache(load or (lambda: base_and_start(name, settings.revision, settings.device)[1]))
    with recorded_warnings() as warnings, recorded_notes() as notes:
        sorted_data = None
        if is_takedown(source, settings):
            _require_classes(method, (), "words and sorted manifests give none")
            require_fit(model(), request)
            sorted_data = read_takedown(source, settings, lambda: _sorting_model(settings, model()))
            source, catalogue, forget = sorted_data.source, sorted_data.catalogue, sorted_data.forget
        else:
            catalogue = read(source, forget=settings.forget)
            forget = choose_forget(catalogue.domains, settings.forget)
            _require_classes(method, catalogue.classes, "this data has no classes")
        min_seen = 2 if method.settings.needs_classes else 1
        split = draw_split(catalogue, settings.replace(forget=forget), min_seen=min_seen)
        # A model that was loaded from a run has that run's folder as its name.
        origin = model().name if load and name == IN_MEMORY else name
        parent = origin_of(origin)
        fitted_before = parent.fitted_pictures if parent else set()
        split = _without_fitted_test(split, fitted_before)
        train = Examples.of(split, split.train, settings.templates, settings.seed)
        if sorted_data:
            split, train = _with_sorted_data(split, train, sorted_data, method, parent)

        supplied = sorted_data.pictures.samples if sorted_data else (*split.train, *split.validation)
        trained_on = _hashes(supplied)
        general = tuple(
            draw_general(location, settings.general_pictures, trained_on | fitted_before, read)
            for location in settings.general
        )
        scored = _hashes(split.test).union(*(_hashes(each.samples) for each in general))
        train = replace(train, keep=_draw_keep(settings, trained_on | scored))
        _warn_if_too_few(train.samples if train.takedown.covers_all else split.test, split.forget)
    validation = Examples.of(split, split.validation, settings.templates, settings.seed)
    if settings.select:
        require_selectable(method, Search.of(request.method_settings, settings.preset), validation)
    return Job(
        source=source,
        settings=settings.replace(model=name, forget=settings.forget if sorted_data else split.forget),
        method=method,
        method_settings=request.method_settings,
        split=split,
        train=train,
        validation=validation,
        general=general,
        warnings=tuple(warnings),
        notes=tuple(notes),
        sorted_pictures=sorted_data.pictures if sorted_data else None,
        parent=parent,
    )


def require_fit(model: Model, request: Request) -> None:
    """Refuse a model that the method cannot edit, before any picture goes through it."""
    settings = request.method_settings
    if settings.trains and (model.gates or holds_gate(model)):
        raise OvduError(
            f"'{model.name}' holds a gate, and training it could release what that forgets. Use --method "
            "gate, or make this edit on the model without its gates, and gate the result."
        )
    settings.require_model(model)
    if isinstance(request, Job):
        settings.require_runnable(model, request.validation)


def _hashes(samples: Collection[Sample]) -> set[str]:
    return {sample.sha256 for sample in samples}


def _require_classes(method: Method, classes: Sequence[str], reason: str) -> None:
    if method.settings.needs_classes and not classes:
        raise OvduError(
            f"The method {method.name} trains on class labels, and {reason}. Use --method gate or "
            "--method distil, or arrange the pictures as <domain>/<class>/ folders and give --forget."
        )


def _sorting_model(settings: RunSettings, model: Model) -> Model:
    """The model that sorts by words. It has no gates, which would make earlier takedowns all look alike.

    Only a SigLIP sorts for itself, because CLIP hardly tells a product shot from an illustration by words.
    """
    if not settings.sort_model and model.readout.has_one_embedding and not model.tower.stem.class_token:
        return model.without_gates()
    try:
        return load_model(settings.sort_model or DEFAULT_MODEL, device=settings.device).without_gates()
    except OvduError as error:
        raise OvduError(f"{error} That model sorts by words. Give another with --set sort_model=.") from error


def _with_sorted_data(
    split: Split, train: Examples, data: SortedData, method: Method, parent: Run | None
) -> tuple[Split, Examples]:
    """Give the method the takedown's words, and every picture that a reviewer corrected.

    A method that cross-validates also gets the test pictures, since its figures then rest on all the data.
    """
    corrected, words, covers_all = (
        data.pictures.corrected(),
        data.pictures.words,
        method.settings.cross_validates,
    )
    hashes = _hashes([*corrected[0], *corrected[1]])
    examined = (each for each in data.catalogue.examined.values() if isinstance(each, Sample))
    corrections = [each for each in examined if each.sha256 in hashes]
    if covers_all:
        samples = tuple({each.sha256: each for each in (*split.train, *split.test, *corrections)}.values())
    else:
        split = _training_on(split, corrections)
        samples, hashes = split.train, _hashes(split.train)
        forget, retain = ([each for each in side if each.sha256 in hashes] for side in corrected)
        corrected = forget, retain
    name = data.name
    if name == FORGET and parent:  # evidence goes by name, so two unnamed takedowns must not share one
        taken = {each.name for each in parent.takedowns}
        name = next(each for n in count(1) if (each := f"{name}-{n}" if n > 1 else name) not in taken)
    describe, unlike = (words.describe, words.unlike) if words else ((), ())
    takedown = Takedown(name, describe, unlike, covers_all, corrected)
    return split, replace(train, samples=samples, takedown=takedown)


def _training_on(split: Split, corrections: Sequence[Sample]) -> Split:
    """Move a reviewer's corrections to the training side, and drop their near copies from the test."""
    if not corrections:
        return split
    groups = copy_groups([*corrections, *split.test])
    corrected, of_test = set(groups[: len(corrections)]), groups[len(corrections) :]
    test = [each for each, group in zip(split.test, of_test, strict=True) if group not in corrected]
    if untested := {each.domain for each in split.test} - {each.domain for each in test}:
        warn(
            f"Every test picture of {', '.join(sorted(untested))} was corrected by hand. Something must be "
            "held out, so those are tested, and not trained on."
        )
        test = [each for each in split.test if each in test or each.domain in untested]
        held_out = {group for each, group in zip(split.test, of_test, strict=True) if each in test}
        corrections = list(compress(corrections, (group not in held_out for group in groups)))
    train = {each.sha256: each for each in (*split.train, *corrections)}
    fields: dict[str, Any] = vars(split) | {"train": tuple(train.values()), "test": tuple(test)}
    return Split(**fields)


def _without_fitted_test(split: Split, fitted: Collection[str]) -> Split:
    """A picture that an earlier edit of the model was fitted to is not held out, so it leaves the test."""
    fresh = tuple(sample for sample in split.test if sample.sha256 not in fitted)
    if not (number := len(split.test) - len(fresh)):
        return split
    if {sample.domain for sample in fresh} == {sample.domain for sample in split.test}:
        note(f"Left out {number} test pictures that an earlier edit of this model was fitted to.")
        return split.testing_on(fresh)
    warn(f"An earlier edit of this model was fitted to {number} of the test pictures, which flatters them.")
    return split


def _draw_keep(settings: RunSettings, taken: Collection[str]) -> tuple[Sample, ...]:
    """Up to `max_per_domain` pictures from each `--keep` folder, but none whose hash is in `taken`."""
    kept: dict[str, Sample] = {}
    for location in settings.keep:
        pictures = list(loose_pictures([Path(location)]))
        number = min(len(pictures), settings.max_per_domain)
        samples, skipped = verify(random.Random(f"{settings.seed}/keep").sample(pictures, number))
        warn_of_skipped(skipped)
        fresh = [sample for sample in samples if sample.sha256 not in taken]
        if not fresh:
            raise OvduError(
                f"--keep {location} has no readable picture that is not also in DATA or scored by --general. "
                "A score on pictures that the edit was fitted to would flatter it: give other pictures."
            )
        if repeated := len(samples) - len(fresh):
            warn(f"Left out {repeated} pictures of --keep {location} that are in DATA or --general.")
        kept |= {sample.sha256: sample for sample in fresh}
    return tuple(kept.values())


def _warn_if_too_few(counted: Sequence[Sample], forget: Collection[str]) -> None:
    """`counted` are the pictures that the verdict will rest on."""
    for side, needed in FEWEST.items():
        if (number := sum((each.domain in forget) == (side == "forget") for each in counted)) < needed:
            warn(
                f"Too few pictures for a verdict: {number} to {side} can be tested, and it takes {needed}. "
                "Add pictures, or give ovdu check further ones afterwards."
            )
