"""One flat set of keys, from flags, TOML or Python, sorted into the data's, the run's and the method's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt

from ovdu.config import (
    DEFAULT_MODEL,
    DEFAULT_TEMPLATE,
    DEFAULT_UNLIKE,
    MethodSettings,
    Names,
    SplitSettings,
    Templates,
    setting_key,
)
from ovdu.data.source import Source
from ovdu.errors import OvduError, unknown
from ovdu.methods.registry import Method

Data = str | Path | Mapping[str, str | Path]
"""A folder, file, hub id or benchmark name; or a folder for each domain."""

SOURCE_KEYS = ("data", "layout", "class_names", "columns", "imagenet_classes", "unsorted")


def _parse_locations(value: Any) -> Any:
    if not isinstance(value, str | Path | list | tuple):
        return value
    return [Source.of(str(item)).location for item in ([value] if isinstance(value, str | Path) else value)]


Locations = Annotated[tuple[str, ...], BeforeValidator(_parse_locations)]


def _on_or_off(value: Any) -> Any:
    return {"true": "on", "false": "off"}.get(word := str(value).lower(), word)


class RunSettings(SplitSettings):
    model: str = DEFAULT_MODEL
    revision: str | None = None
    """Of a model on the hub. A replay pins the one that its run had."""
    method: str | None = None
    """Unset: `gate`."""
    describe: Names = ()
    """What the pictures to forget are, in words. They sort whatever has no domain."""
    unlike: Names = (DEFAULT_UNLIKE,)
    """What the others are."""
    sort_model: str | None = None
    """The contrastive model that reads those words. Unset: the model itself, or else the default one."""
    tiles: Annotated[Literal["on", "off"], BeforeValidator(_on_or_off)] = "off"
    """Whether a generative model's processor keeps cutting pictures into tiles."""
    preset: Literal["default", "paper", "plain"] = "default"
    select: bool = False
    """Search the method's grid on validation pictures of seen classes."""
    hold_out_classes: bool = True
    """Whether that search keeps some seen classes out of its trainings, where there are enough."""
    templates: Templates = (DEFAULT_TEMPLATE,)
    general: Locations = ()
    """Labelled sets that are scored before and after."""
    general_pictures: PositiveInt = 1000
    """The most that are drawn from each general set."""
    keep: Locations = ()
    """Folders of other pictures that must stay as they are."""
    page_pictures: bool = True
    """Whether `report.html` shows example pictures."""
    device: str | None = None


_EARLIER_DEFAULTS: tuple[tuple[tuple[str, ...], dict[str, Any]], ...] = (
    ((), {"hold_out_classes": False}),
    (("gate",), {"site": "pool"}),
    (("adu",), {"pool_prompts": False}),
    (
        ("tms", "neggrad", "neggrad-fisher", "semu", "sam"),
        {"anchor": 30.0, "token_sample": None, "token_noise": 0.0},
    ),
)
"""Each with the methods that it is of, or with none if it is of all."""


def earlier_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """For the settings of a stored run or job: the defaults of its release, where they have changed since.

    Each change added a setting, so one that lacks it is from before.
    """
    changes = (
        change
        for methods, change in _EARLIER_DEFAULTS
        if (not methods or stored.get("method") in methods) and change.keys() - stored.keys()
    )
    return {key: value for change in changes for key, value in change.items()}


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
    return RunSettings.parse({key: value for key, value in values.items() if key in RunSettings.model_fields})


def preset_of(method: Method, preset: str) -> dict[str, Any]:
    paper, plain = method.settings.paper_preset, method.settings.plain_preset
    return {"paper": {**paper}, "plain": {**paper, **plain}}.get(preset, {})


def method_settings_of(values: Mapping[str, Any], method: Method, preset: str) -> MethodSettings:
    """The method's defaults, then the preset, then what was given."""
    taken = (*SOURCE_KEYS, *RunSettings.model_fields)
    own = method.settings.model_fields
    if clashes := [key for key in own if key in taken]:
        raise OvduError(
            f"The method {method.name} declares '{clashes[0]}', which is a setting of the run. Rename it."
        )
    given = {key: value for key, value in values.items() if key not in taken}
    for key in given:
        if key not in own:
            raise unknown(f"{method.name} setting", key, (*taken, *own))
    from_preset = preset_of(method, preset)
    if "steps" in given and "epochs" in own:
        from_preset["epochs"] = None  # they would overrule the steps that were asked for
    return method.settings.parse(from_preset | given)
