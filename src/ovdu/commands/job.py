"""A run that is ready to start: every setting resolved and every picture drawn."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from ovdu.commands.sort import Handed, hand_in, is_takedown
from ovdu.config import DEFAULT_MODEL, MethodSettings
from ovdu.data.catalogue import Catalogue, Sample, warn_of_skipped
from ovdu.data.pictures import loose_pictures, verify
from ovdu.data.source import read_catalogue
from ovdu.data.split import Split, choose_forget, draw_split
from ovdu.domain.sorting import SortedPictures
from ovdu.errors import OvduError
from ovdu.evaluation.comparison import GeneralSet, draw_general
from ovdu.evaluation.evidence import FEWEST
from ovdu.examples import Examples, Takedown
from ovdu.methods.gate.ledger import holds_gate, ledger_of, ungated
from ovdu.methods.gate.method import GateSettings, gate_depth
from ovdu.methods.registry import Method, MethodFunction
from ovdu.methods.training.fisher import MaskSettings
from ovdu.methods.training.selection import Search, held_out_classes, require_selectable
from ovdu.methods.training.settings import LoopSettings
from ovdu.models.devices import choose_device
from ovdu.models.loading import IN_MEMORY, locate
from ovdu.models.model import Model
from ovdu.progress import note, recorded_notes, recorded_warnings, warn
from ovdu.runs.run import as_run, base_and_start, load_model, run_around
from ovdu.settings import Request, RunSettings


@dataclass(frozen=True)
class Job(Request):
    split: Split
    train: Examples
    validation: Examples
    general: tuple[GeneralSet, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    heap: SortedPictures | None
    """Every picture that was handed in, where the gate must cover them all."""
    inherited: frozenset[str]
    """The hashes of the pictures that the model's earlier edits were fitted to."""

    @property
    def search(self) -> Search:
        held_out = held_out_classes(self.train) if self.settings.hold_out_classes else []
        return Search.of(self.method_settings, self.settings.preset, held_out)

    def method_settings_for(self, model: Model) -> MethodSettings:
        """What is stored: `auto` may stand for other values in a later release."""
        settings = self.method_settings
        return settings.for_model(model) if isinstance(settings, LoopSettings) else settings


def prepare_job(values: Mapping[str, Any], function: MethodFunction | None = None) -> Job:
    """From flat keys, which are what another process is sent."""
    return draw_job(Request.parse(values, function))


def draw_job(
    request: Request, read: Callable[..., Catalogue] = read_catalogue, load: Callable[[], Model] | None = None
) -> Job:
    """Check all that can be checked before the long work.

    A sweep gives a `read` that lists each source once. `load` gives the model, where that is needed early.
    """
    source, settings = request.source, request.settings
    method, method_settings = request.method, request.method_settings
    choose_device(settings.device)
    name = settings.model if settings.model == IN_MEMORY else locate(settings.model)
    base = cache(load or (lambda: base_and_start(name, settings.revision, settings.device)[1]))
    with recorded_warnings() as warnings, recorded_notes() as notes:
        handed = None
        if is_takedown(source, settings):
            _require_gate(method)
            require_fit(base(), request)
            handed = hand_in(source, settings, lambda: _sorter(settings, base()))
            source, catalogue = handed.source, handed.catalogue
        else:
            catalogue = read(source, forget=settings.forget)
            choose_forget(catalogue.domains, settings.forget)
            _require_classes(method, catalogue)
        drawn = settings.replace(forget=handed.forget) if handed else settings
        split = draw_split(catalogue, drawn, min_seen=2 if method.settings.needs_classes else 1)
        earlier = as_run(name) or run_around(name)
        inherited = frozenset(earlier.fitted_pictures if earlier else ())
        split = _without_inherited(split, inherited)
        supplied = handed.heap.samples if handed else (*split.train, *split.validation)
        trained_on = {sample.sha256 for sample in supplied}
        general = tuple(
            draw_general(location, settings.general_pictures, trained_on | inherited, read)
            for location in settings.general
        )
        scored = {
            sample.sha256
            for samples in (split.test, *(each.samples for each in general))
            for sample in samples
        }
        keep = _draw_keep(settings, trained_on | scored)
        _warn_if_too_few((*split.train, *split.test) if handed else split.test, split.forget)
    train = Examples.of(split, split.train, settings.templates, settings.seed, keep)
    if handed:
        train = _with_whole_heap(train, split, handed)
    validation = Examples.of(split, split.validation, settings.templates, settings.seed)
    if settings.select:
        require_selectable(method, Search.of(method_settings, settings.preset), validation)
    if isinstance(method_settings, MaskSettings):
        method_settings.thresholds(split.forget)
    settings = settings.replace(model=name, forget=settings.forget if handed else split.forget)
    return Job(
        *(source, settings, method, method_settings, split, train, validation, general),
        *(tuple(warnings), tuple(notes), handed.heap if handed else None, inherited),
    )


def require_fit(model: Model, request: Request) -> None:
    """What the method would refuse of this model, before any picture is read by it."""
    method_settings = request.method_settings
    if isinstance(method_settings, GateSettings):
        gate_depth(model, method_settings)
    elif ledger_of(model).gates or holds_gate(model):
        raise OvduError(
            f"'{model.name}' holds a gate, and training it could release what that forgets. Use --method "
            "gate, or make this edit on the model without its gates, and gate the result."
        )
    if isinstance(method_settings, LoopSettings) and isinstance(request, Job):
        method_settings.require_runnable(model, request.validation)


def _warn_if_too_few(counted: Sequence[Sample], forget: Collection[str]) -> None:
    """`counted` are the pictures that the verdict will rest on."""
    for side, needed in FEWEST.items():
        if (count := sum((each.domain in forget) == (side == "forget") for each in counted)) < needed:
            warn(
                f"Too few pictures for a verdict: {count} to {side} can be tested, and it takes {needed}. "
                "Add pictures, or give ovdu check further ones afterwards."
            )


def _with_whole_heap(train: Examples, split: Split, handed: Handed) -> Examples:
    """A heap holds out no picture, since cross-validation says more. Every correction is fitted on."""
    corrected, words = handed.heap.corrected(), handed.heap.words
    hashes = {sample.sha256 for side in corrected for sample in side}
    sided = (each for each in handed.catalogue.examined.values() if isinstance(each, Sample))
    samples = {
        each.sha256: each for each in (*split.train, *split.test, *(s for s in sided if s.sha256 in hashes))
    }
    described = (words.describe, words.unlike) if words else ((), ())
    takedown = Takedown(handed.name, *described, covers_all=True, corrected=corrected)
    return replace(train, samples=tuple(samples.values()), takedown=takedown)


def _without_inherited(split: Split, inherited: Collection[str]) -> Split:
    """What an earlier edit of the model was fitted to is not held out."""
    fresh = tuple(sample for sample in split.test if sample.sha256 not in inherited)
    if not (count := len(split.test) - len(fresh)):
        return split
    if {sample.domain for sample in fresh} == {sample.domain for sample in split.test}:
        note(f"Left out {count} test pictures that an earlier edit of this model was fitted to.")
        return split.testing_on(fresh)
    warn(f"An earlier edit of this model was fitted to {count} of the test pictures, which flatters them.")
    return split


def _require_gate(method: Method) -> None:
    if method.settings is not GateSettings:
        raise OvduError(
            f"Words and sorted manifests are for the gate, and not for {method.name}. Leave out --method."
        )


def _sorter(settings: RunSettings, base: Model) -> Model:
    """Without its gates, to which an earlier takedown's pictures would all look alike.

    Only a SigLIP sorts for itself. CLIP hardly tells a product shot from an illustration by words.
    """
    if not settings.sort_model and base.readout.has_one_embedding and not base.tower.stem.class_token:
        return ungated(base)
    try:
        return ungated(load_model(settings.sort_model or DEFAULT_MODEL, device=settings.device))
    except OvduError as error:
        raise OvduError(f"{error} That model sorts by words. Give another with --set sort_model=.") from error


def _require_classes(method: Method, catalogue: Catalogue) -> None:
    if method.settings.needs_classes and not catalogue.classes:
        raise OvduError(
            f"The method {method.name} trains on class labels, and this data has no classes. "
            "Use --method gate, or arrange the pictures as <domain>/<class>/ folders."
        )


def _draw_keep(settings: RunSettings, taken: Collection[str]) -> list[Sample]:
    """Up to `max_per_domain` pictures from each folder, and none that the run scores or already has."""
    kept: dict[str, Sample] = {}
    for location in settings.keep:
        pictures = list(loose_pictures([Path(location)]))
        count = min(len(pictures), settings.max_per_domain)
        samples, skipped = verify(random.Random(f"{settings.seed}/keep").sample(pictures, count))
        warn_of_skipped(skipped)
        fresh = [sample for sample in samples if sample.sha256 not in taken]
        if not fresh:
            raise OvduError(
                f"--keep {location} has no readable picture that is not also in DATA or scored by --general. "
                "A score on pictures that the edit was fitted to would flatter it: give other pictures."
            )
        if len(fresh) < len(samples):
            warn(
                f"Left out {len(samples) - len(fresh)} pictures of --keep {location} "
                "that are in DATA or --general."
            )
        kept |= {sample.sha256: sample for sample in fresh}
    return list(kept.values())
