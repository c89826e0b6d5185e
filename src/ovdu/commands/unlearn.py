"""`unlearn`: from pictures and a model to a run folder."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from ovdu.commands.arguments import Data, absolute
from ovdu.commands.execution import execute, save
from ovdu.commands.job import draw_job, require_fit
from ovdu.commands.sort import write_beside, write_sorted
from ovdu.config import parse_names, unset_if_none
from ovdu.domain.sorting import OneSidedSortError
from ovdu.errors import OvduError
from ovdu.examples import InseparableError
from ovdu.files import read_toml
from ovdu.methods.registry import MethodFunction, find_method, is_built_in
from ovdu.models.loading import IN_MEMORY, locate
from ovdu.models.model import Model
from ovdu.report.pictures import by_kind, write_mistakes_page
from ovdu.runs.checkpoint import checkpoint_bytes
from ovdu.runs.folder import RECORD, claimed, require_room, writing_to
from ovdu.runs.migrate import replayable
from ovdu.runs.record import read_record
from ovdu.runs.run import ModelLike, Run, base_and_start, open_run
from ovdu.settings import Request, normalise_keys, source_values

_ALTERNATIVES = ({"seen", "seen_fraction"}, {"steps", "epochs"})
"""Each pair says one thing in two ways, so a flag for either replaces both in a `--config` file."""


def unlearn(
    data: Data | None = None,
    *,
    forget: str | Sequence[str] | None = None,
    out: str | Path,
    model: ModelLike | None = None,
    method: str | MethodFunction | None = None,
    describe: str | Sequence[str] | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> Run:
    """Make `model` forget the domains `forget` of `data`, and write the run to the new folder `out`.

    `describe` says in words what to forget, for pictures that nobody has sorted.
    `settings` are those of `--set`, such as `shots=4` or `preset="paper"`. They overrule `config`, which is
    a TOML file or a `run.json`. A model in memory stays as it is.
    """
    model = model.folder if isinstance(model, Run) else model
    in_memory = isinstance(model, Model | nn.Module | tuple)
    named = {
        "data": data,
        "forget": forget,
        "describe": describe,
        "model": IN_MEMORY if in_memory else model and str(model),
        "method": getattr(method, "__name__", "method") if callable(method) else method,
    }
    values = normalise_keys(settings) | {key: value for key, value in named.items() if value is not None}
    if config is not None:
        values = with_config(Path(config).expanduser(), values)

    if "describe" in values and not parse_names(values["describe"]) and config is None:
        raise OvduError("--describe is empty. Give it words, as in --describe cartoon.")
    folder = absolute(out)

    request = Request.parse(values, method if callable(method) else None)
    asked = request.settings

    @cache
    def models() -> tuple[Model, Model]:
        return base_and_start(model if in_memory and model else asked.model, asked.revision, asked.device)

    with claimed(folder, _inputs(request)):
        try:
            job = draw_job(request, load=lambda: models()[1])
        except OneSidedSortError as error:
            page = write_beside(folder, error.pictures, _given(request, values))
            raise OvduError(f"{error} Look at {page}") from error
        base, start = models()
        require_fit(start, job)
        require_room(folder, checkpoint_bytes(start))
        try:
            result = execute(job, base, start)
        except InseparableError as error:
            page = folder.with_name(f"{folder.name}-refused.html")  # a run that fails leaves no folder
            parts = "The gate was refused", str(error), by_kind(error.mistakes), error.samples, base.library
            with writing_to(page.parent):
                write_mistakes_page(page, *parts, with_pictures=asked.page_pictures)
            advice = f"Look at {page}"
            if job.sorted_pictures and not job.sorted_pictures.is_from_manifest:
                review = write_beside(folder, job.sorted_pictures, _given(request, values))
                advice += f", and correct the sort in {review}"
            raise OvduError(f"{error} {advice}") from error
        if job.sorted_pictures and not job.sorted_pictures.is_from_manifest:
            write_sorted(folder, job.sorted_pictures, _given(request, values))
        save(result, folder, with_checkpoint=True)
    return open_run(folder)


def _given(request: Request, keys: Collection[str]) -> dict[str, Any]:
    """The settings of these keys as they were parsed, with paths that hold in any working directory."""
    given = {key: value for key, value in request.flat().items() if key in keys}
    models = (key for key in ("model", "sort_model") if given.get(key) not in (None, IN_MEMORY))
    return given | {key: locate(given[key]) for key in models}


def _inputs(request: Request) -> list[str]:
    """The paths that the run reads, and must therefore not remove from an unfinished folder."""
    source, asked = request.source, request.settings
    names = source.location, source.class_names, asked.model, asked.sort_model, *asked.keep, *asked.general
    return [name for name in (*names, *source.domains.values()) if name]


def with_config(path: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a TOML file or of a run to replay, overruled by those that were `given`."""
    path = path / RECORD if path.is_dir() else path
    stored = _from_record(path, given) if path.suffix.lower() == ".json" else _from_toml(path)
    overruled = {key for pair in _ALTERNATIVES if pair & given.keys() for key in pair}
    return {key: value for key, value in stored.items() if key not in overruled} | dict(given)


def _from_toml(path: Path) -> dict[str, Any]:
    return {key: unset_if_none(value) for key, value in normalise_keys(read_toml(path)).items()}


def _from_record(path: Path, given: Mapping[str, Any]) -> dict[str, Any]:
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
        # These come first, so that a stray key among them cannot replace the method that was checked above.
        **(replayable(record.method_settings) if is_same_recipe else {}),
        **source_values(record.data),
        **settings.model_dump(exclude={"device"}),
        "revision": None if "model" in given else record.base.revision,
    }


def _built_in_name(method: str) -> str | None:
    """None for a user's own method, which keeps its settings wherever its file is now."""
    return find_method(method).name if is_built_in(method) else None
