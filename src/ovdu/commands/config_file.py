"""`--config`: a TOML file of settings, or the `run.json` of a run to replay."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovdu.config import unset_if_none
from ovdu.errors import OvduError
from ovdu.files import read_toml
from ovdu.methods.registry import find_method, is_built_in
from ovdu.models.loading import IN_MEMORY
from ovdu.runs.folder import RECORD
from ovdu.runs.record import read_record
from ovdu.settings import normalise_keys, source_values

_RIVALS = ({"seen", "seen_fraction"}, {"steps", "epochs"})
"""Two ways to say one thing. A flag for either replaces both of the file's."""


def with_config(path: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The file's settings, under those that were `given` beside it."""
    path = path / RECORD if path.is_dir() else path
    stored = _replayed(path, given) if path.suffix.lower() == ".json" else _written(path)
    overruled = {key for rivals in _RIVALS if rivals & given.keys() for key in rivals}
    return {key: value for key, value in stored.items() if key not in overruled} | dict(given)


def _written(path: Path) -> dict[str, Any]:
    return {key: unset_if_none(value) for key, value in normalise_keys(read_toml(path)).items()}


def _replayed(path: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    record = read_record(path)
    if record.amended:
        raise OvduError(f"{path} records an amendment. Replay the run that it amends, and amend that again.")
    settings, method = record.settings, record.settings.method
    if not is_built_in(method) and "method" not in given:
        raise OvduError(
            f"{path} names the method {method}, and a stored run never makes ovdu run code. "
            "If you trust that file, give it yourself with --method."
        )
    if settings.model == IN_MEMORY and "model" not in given:
        raise OvduError(f"The run of {path} started from a model in memory. Give that model with --model.")
    is_same_method = _built_in_name(str(given.get("method", method))) == _built_in_name(method)
    is_same_recipe = is_same_method and given.get("preset", settings.preset) == settings.preset
    return {
        # First, so that a stray key among them cannot replace the method that was checked above.
        **(record.method_settings if is_same_recipe else {}),
        **source_values(record.data),
        **settings.model_dump(exclude={"device"}),
        "revision": None if "model" in given else record.base.revision,
    }


def _built_in_name(method: str) -> str | None:
    """None for a user's own method, which keeps its settings wherever its file is now."""
    return find_method(method).name if is_built_in(method) else None
