"""The request: one flat set of keys, from flags, TOML or Python, parsed once into typed parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PositiveInt

from ovdu.config import (
    DEFAULT_METHOD,
    DEFAULT_MODEL,
    DEFAULT_TEMPLATE,
    DEFAULT_UNLIKE,
    MethodSettings,
    Names,
    Preset,
    SplitSettings,
    Templates,
    setting_key,
)
from ovdu.data.source import Source
from ovdu.errors import OvduError, unknown
from ovdu.methods.registry import Method, MethodFunction, find_method

SOURCE_KEYS = ("data", "layout", "class_names", "columns", "imagenet_classes", "unsorted")


_OVERRULED_BY = {"steps": "epochs", "tau": "density"}
"""A preset may set the second of each pair, which would silently overrule the first if the user gave it."""


def parse_locations(value: Any) -> Any:
    """One path or several, made absolute."""
    if not isinstance(value, str | Path | list | tuple):
        return value
    return [Source.of(str(item)).location for item in ([value] if isinstance(value, str | Path) else value)]


Locations = Annotated[tuple[str, ...], BeforeValidator(parse_locations)]


class RunSettings(SplitSettings):
    model: str = DEFAULT_MODEL
    """Edit this model."""
    revision: str | None = None
    """Load this revision from the hub. A replay uses that of its run."""
    method: str = DEFAULT_METHOD
    """Use this method."""
    describe: Names = ()
    """Describe the pictures to forget. The words label every picture without a domain."""
    unlike: Names = (DEFAULT_UNLIKE,)
    """Describe the pictures to retain."""
    sort_model: str | None = None
    """Sort with this model. If unset, a SigLIP sorts for itself, and the default model for others."""
    preset: Preset = "default"
    select: bool = False
    """Search the method's grid on validation pictures of seen classes."""
    hold_out_classes: bool = True
    """Keep some seen classes out of that search's training, if there are enough."""
    templates: Templates = (DEFAULT_TEMPLATE,)
    """Score classes with these prompts."""
    general: Locations = ()
    """Score these labelled sets before and after."""
    general_pictures: PositiveInt = 1000
    """Draw at most this many from each general set."""
    keep: Locations = ()
    """Retain pictures like those in these folders too."""
    page_pictures: bool = True
    """Show example pictures in `report.html`."""
    device: str | None = None
    """If unset, the best one present is used."""


@dataclass(frozen=True)
class Request:
    """All that a run is asked to do. Parsing it reads no picture and loads no model."""

    source: Source
    settings: RunSettings
    method: Method
    method_settings: MethodSettings
    """The method's defaults, then the preset, then what was given."""

    @classmethod
    def parse(cls, values: Mapping[str, Any], function: MethodFunction | None = None) -> Self:
        """`function` is a method that was passed as a function, and not by its name."""
        taken = (*SOURCE_KEYS, *RunSettings.model_fields)
        source, settings = source_of(values), run_settings_of(values)
        method = find_method(function or settings.method)
        own = method.settings.model_fields
        if clashes := [key for key in own if key in taken]:
            raise OvduError(
                f"The method {method.name} declares '{clashes[0]}', which is a setting of the run. Rename it."
            )
        given = {key: value for key, value in values.items() if key not in taken}
        if not function and not values.get("method"):
            _refuse_settings_of_tms(settings, [key for key in given if key not in own])
        for key in given:
            if key not in own:
                raise unknown(f"{method.name} setting", key, (*taken, *own))
        preset = method.settings.preset(settings.preset)
        for asked, overruling in _OVERRULED_BY.items():
            if asked in given and overruling in own:
                preset[overruling] = None
        return cls(
            source, settings.replace(method=method.name), method, method.settings.parse(preset | given)
        )

    def flat(self) -> dict[str, Any]:
        """The inverse of `parse`, which is how a request is sent to another process."""
        return self.method_settings.model_dump() | source_values(self.source) | self.settings.model_dump()


def _refuse_settings_of_tms(settings: RunSettings, others: list[str]) -> None:
    """A user who gives a setting of tms but no method expects tms, and should not silently get a gate."""
    asked = {"preset": settings.preset != "default", "select": settings.select}
    asked |= {key: key in find_method("tms").settings.model_fields for key in others}
    if key := next(filter(asked.get, asked), None):
        raise OvduError(
            f"'{key}' is a setting of tms, and the default method is gate. "
            "Add --method tms for the paper's method, or leave that setting out."
        )


def normalise_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    normalised = {setting_key(key): value for key, value in values.items()}
    if len(normalised) < len(values):
        raise OvduError(f"A setting is given twice, in two spellings, among: {', '.join(values)}. Keep one.")
    return normalised


def source_of(values: Mapping[str, Any]) -> Source:
    if not isinstance(values.get("data"), str | Path | Mapping | None):
        raise OvduError(
            f"Invalid value {values['data']!r} for 'data'. Give a path, a name or a folder for each domain."
        )
    return Source.of(values.get("data"), **{key: values.get(key) for key in SOURCE_KEYS if key != "data"})


def without_source(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that `source_of` does not read."""
    return {key: value for key, value in values.items() if key not in SOURCE_KEYS}


def source_values(source: Source) -> dict[str, Any]:
    """The inverse of `source_of`."""
    return {"data": source.location or source.domains, **source.model_dump(exclude={"location", "domains"})}


def run_settings_of(values: Mapping[str, Any]) -> RunSettings:
    own = {key: value for key, value in values.items() if key in RunSettings.model_fields}
    if own.get("method") is None:
        own.pop("method", None)
    return RunSettings.parse(own)
