"""A job's identity, which decides whether a sweep already holds it, and its labels and folder name."""

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import PurePath
from typing import Any

from ovdu.cache import content_key
from ovdu.commands.job import Job
from ovdu.config import MethodSettings, Preset
from ovdu.data.split import DEFAULT_SEEN_FRACTION
from ovdu.methods.registry import find_method, is_built_in
from ovdu.models.model import Model
from ovdu.names import short_name
from ovdu.report.means import Labels
from ovdu.settings import RunSettings
from ovdu.sweeps.plan import Combination

Identity = dict[str, Any]
"""Every resolved setting, with digests in place of paths, so that data and models may move."""

PICTURES = "pictures"
WEIGHTS = "base_weights"
SOURCE = "method_source"
VERSION = "method_version"

_NO_PART_OF_IDENTITY = {"model", "revision", "general", "keep", "device", "page_pictures"}
_LABELLED = {"data", "model", "method", "forget", "seen_fraction", "shots", "seed"}
_NAME_LENGTH = 80


def identify(job: Job, base: Model) -> Identity:
    split = job.split
    general = [each.samples for each in job.general]
    roles = (split.train, split.validation, split.test, job.train.keep, *general)
    pictures = [[(sample.sha256, sample.domain, sample.label) for sample in samples] for samples in roles]
    return {
        **job.settings.model_dump(mode="json", exclude=_NO_PART_OF_IDENTITY),
        **job.method_settings_for(base).model_dump(mode="json"),
        "method": short_name(job.method.name),
        "class_names": content_key(dict(split.class_names), [each.class_names for each in job.general]),
        VERSION: job.method_settings.version,
        SOURCE: job.method.source_sha256,
        WEIGHTS: base.fingerprint,
        PICTURES: content_key(pictures),
    }


def with_defaults(stored: Identity) -> Identity:
    """Give each setting that has been added since the job ran its default value."""
    built_in = stored.get("method") if not stored.get(SOURCE) else None
    return _defaults_of(built_in, stored["preset"]) | stored


@cache
def _defaults_of(method: str | None, preset: Preset) -> Identity:
    own = find_method(method).settings if method and is_built_in(method) else MethodSettings
    of_run = RunSettings().model_dump(mode="json", exclude=_NO_PART_OF_IDENTITY)
    return of_run | own.parse(own.preset(preset)).model_dump(mode="json")


def differences(old: Identity, new: Identity) -> list[str]:
    return [key for key in old | new if old.get(key) != new.get(key)]


def describe_differences(old: Identity, new: Identity) -> str:
    digests = {
        PICTURES: "the pictures differ",
        WEIGHTS: "the base model's weights differ",
        SOURCE: "the method's source differs",
        "class_names": "the class names differ",
        VERSION: "the method's version differs",
    }
    keys = differences(old, new)
    if "method" in keys:
        keys = ["method"]
    elif set(keys) - digests.keys():  # other pictures then follow from the other settings
        keys = [key for key in keys if key != PICTURES]
    return "; ".join(
        digests.get(key) or f"{key} was {json.dumps(old.get(key))} and is now {json.dumps(new.get(key))}"
        for key in keys
    )


def label(point: Combination, job: Job) -> Labels:
    """A key of the grid that has no column in the tables becomes part of the variant's name."""
    settings, method = job.settings, point.axes.get("method") or short_name(job.method.name)
    variant = [point.variant] if point.variant else []
    if "method" in point.axes or not variant:
        variant.append(method)
    variant += [
        name or f"{key}={_text(point.values[key])}"
        for key, name in point.axes.items()
        if key not in _LABELLED
    ]
    if not job.split.classes:
        seen = shots = ""
    else:
        fraction = settings.seen_fraction or DEFAULT_SEEN_FRACTION
        seen = f"{len(job.split.seen)} classes" if settings.seen else f"{fraction:g}"
        shots = str(settings.shots)
    return Labels(
        data=point.axes.get("data") or short_name(job.source.location or "+".join(job.source.domains)),
        model=point.axes.get("model") or short_name(settings.model),
        variant=", ".join(variant),
        forget=tuple(sorted(job.split.forget)),
        seen_fraction=seen,
        shots=shots,
        seed=settings.seed,
    )


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "+".join(f"{key}:{_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return "+".join(map(_text, value))
    return short_name(str(value)) if isinstance(value, str | PurePath) else json.dumps(value)


def folder_name(labels: Labels, identity: Identity) -> str:
    """A readable name that is safe on any file system. The digest at its end makes it unique."""
    words = (labels.variant, labels.data, *labels.forget, labels.seen_fraction, labels.shots)
    slug = "-".join(re.findall(r"[a-z0-9]+(?:\.\d+)?", " ".join(words).lower()))[:_NAME_LENGTH]
    return f"{slug}-seed{labels.seed}-{content_key(identity)[:10]}".lstrip("-")
