"""A run that is ready to start: every setting resolved and every picture drawn, with no model loaded."""

import random
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdu.config import MethodSettings
from ovdu.data.catalogue import Catalogue, Sample
from ovdu.data.messages import warn_of_skipped
from ovdu.data.pictures import loose_pictures, verify
from ovdu.data.source import Source, read_catalogue
from ovdu.data.split.drawing import Split, draw_split
from ovdu.errors import OvduError
from ovdu.methods.examples import Examples
from ovdu.methods.registry import Method, MethodFunction, find_method
from ovdu.methods.selection import require_selectable
from ovdu.methods.training.masked import MaskSettings
from ovdu.models.devices import choose_device
from ovdu.models.loading import IN_MEMORY, locate
from ovdu.progress import recorded_warnings, warn
from ovdu.scoring.general import GeneralSet, draw_general
from ovdu.store.settings import RunSettings, method_settings_of, run_settings_of, source_of


@dataclass(frozen=True)
class Job:
    source: Source
    settings: RunSettings
    method: Method
    method_settings: MethodSettings
    split: Split
    train: Examples
    validation: Examples
    general: tuple[GeneralSet, ...]
    warnings: tuple[str, ...]


def prepare_job(
    values: Mapping[str, Any],
    function: MethodFunction | None = None,
    read: Callable[..., Catalogue] = read_catalogue,
) -> Job:
    """Check all that can be checked before the long work. `function` is a method that has no name.

    A sweep gives a `read` that lists each source once.
    """
    source, settings = source_of(values), run_settings_of(values)
    choose_device(settings.device)
    with recorded_warnings() as warnings:
        catalogue = read(source, forget=settings.forget)
        method = _choose_method(function or settings.method, has_classes=bool(catalogue.classes))
        method_settings = method_settings_of(values, method, settings.preset)
        split = draw_split(catalogue, settings, min_seen=2 if method.settings.needs_classes else 1)
        trained_on = {sample.sha256 for sample in (*split.train, *split.validation)}
        general = tuple(
            draw_general(location, settings.general_pictures, trained_on, read)
            for location in settings.general
        )
        scored = {
            sample.sha256
            for samples in (split.test, *(each.samples for each in general))
            for sample in samples
        }
        keep = _draw_keep(settings, trained_on | scored)
    train = Examples.of(split, split.train, settings.templates, settings.seed, keep)
    validation = Examples.of(split, split.validation, settings.templates, settings.seed)
    if settings.select:
        require_selectable(method, validation)
    if isinstance(method_settings, MaskSettings):
        method_settings.thresholds(split.forget)
    model = settings.model if settings.model == IN_MEMORY else locate(settings.model)
    settings = settings.replace(model=model, method=method.name, forget=split.forget)
    return Job(source, settings, method, method_settings, split, train, validation, general, tuple(warnings))


def _choose_method(asked: str | MethodFunction | None, *, has_classes: bool) -> Method:
    if asked is None and not has_classes:
        warn("The data has no classes, so the method is gate, which needs none.")
    method = find_method(asked or ("tms" if has_classes else "gate"))
    if method.settings.needs_classes and not has_classes:
        raise OvduError(
            f"The method {method.name} trains on class labels, and this data has no classes. "
            "Use --method gate, or arrange the pictures as <domain>/<class>/ folders."
        )
    return method


def _draw_keep(settings: RunSettings, taken: Collection[str]) -> list[Sample]:
    """Up to `max_per_domain` pictures from each folder, and none that the run scores or already has."""
    kept: dict[str, Sample] = {}
    for location in settings.keep:
        pictures = loose_pictures([Path(location)])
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
