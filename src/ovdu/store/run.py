"""Opening a finished run, and any other thing that can stand for a model."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ovdu.data.source import Source, read_catalogue
from ovdu.data.split.drawing import Split, restore_split
from ovdu.errors import OvduError
from ovdu.models.edit import apply_saved_edit, read_edit_header
from ovdu.models.loading import IN_MEMORY, adopt, load_checkpoint
from ovdu.models.model import Model
from ovdu.store.checkpoint import weights_sha256
from ovdu.store.folder import CHECKPOINT, EDIT, RECORD, UNFINISHED, is_run
from ovdu.store.record import RunRecord, read_record


class Run(RunRecord):
    """A finished run: what its `run.json` holds, and where it is."""

    folder: Path

    @property
    def record(self) -> RunRecord:
        return RunRecord(**{name: getattr(self, name) for name in RunRecord.model_fields})


ModelLike = str | Path | Run | Model | nn.Module | tuple[nn.Module, Any]
"""A hub id, a checkpoint or run folder, `open_clip:ARCHITECTURE/TAG`, or a model in memory."""


def open_run(run: str | Path | Run) -> Run:
    folder = run.folder if isinstance(run, Run) else Path(run).expanduser().absolute()
    if not (folder / RECORD).is_file():
        if (folder / UNFINISHED).exists():
            raise OvduError(f"The run in {folder} is unfinished. Run its command again to finish it.")
        raise OvduError(f"{folder} is not a run folder: it has no {RECORD}. Give the --out of ovdu unlearn.")
    record = read_record(folder / RECORD)
    read_edit_header(folder / EDIT)
    return Run(**dict(record), folder=folder)


def as_run(model: ModelLike) -> Run | None:
    """The run that `model` names, if it names one."""
    if isinstance(model, Run) or (isinstance(model, str | Path) and is_run(Path(model).expanduser())):
        return open_run(model)
    return None


def run_around(model: ModelLike) -> Run | None:
    """The run whose `model/` this checkpoint is. Its record says which pictures the edit has seen."""
    if isinstance(model, str | Path):
        folder = Path(model).expanduser().resolve()
        with suppress(OvduError):  # the checkpoint can be used without it
            return open_run(folder.parent) if folder.name == CHECKPOINT else None
    return None


def fitted_pictures(run: Run | None) -> set[str]:
    """The hashes of the pictures that an edit is known to have seen."""
    if run is None:
        return set()
    return {picture.sha256 for picture in (*run.split.train, *run.split.validation)} | set(run.kept_pictures)


def load_model(
    model: ModelLike, processor: Any = None, *, architecture: str | None = None, device: str | None = None
) -> Model:
    """Load a model once, to pass it to several calls. One in memory is copied, and stays as it is.

    A transformers model comes with its `processor`, unless it was loaded from a place that has one. An
    open_clip model comes with the name of its `architecture`, and may come with its tokenizer as `processor`.
    """
    if isinstance(model, Model):
        return model
    if isinstance(model, tuple):
        model, processor = model
    if isinstance(model, nn.Module):
        return adopt(model, processor, architecture=architecture, device=device)
    if run := as_run(model):
        return replace(_load_edited(run, device), name=str(run.folder), revision=None)
    return load_checkpoint(str(model), device=device)


def _load_edited(run: Run, device: str | None) -> Model:
    checkpoint = run.folder / CHECKPOINT
    if run.checkpoint is None or not checkpoint.is_dir():
        return load_base_and_edit(run, device=device)[1]
    if weights_sha256(checkpoint) != run.checkpoint.sha256:
        raise OvduError(
            f"{checkpoint} no longer holds the weights that the run saved. "
            f"ovdu export {run.folder} rebuilds it."
        )
    return load_checkpoint(checkpoint, device=device)


def load_base_and_edit(
    run: Run, base: ModelLike | None = None, device: str | None = None
) -> tuple[Model, Model]:
    """The run's base model, or `base` where that has moved, and the same with the run's edit applied."""
    loaded = _load_recorded_base(run, device) if base is None else load_model(base, device=device)
    return loaded, apply_saved_edit(run.folder / EDIT, loaded)


def _load_recorded_base(run: Run, device: str | None) -> Model:
    name = run.base.name
    if name == IN_MEMORY or name == str(run.folder) or (Path(name).is_absolute() and not Path(name).exists()):
        raise OvduError(
            f"The base model of {run.folder} is no longer at hand: {name}. Say where it is with --base."
        )
    if run.base.revision:
        return load_checkpoint(name, device=device, revision=run.base.revision)
    return load_model(name, device=device)


def load_split(run: Run, moved: Source | None = None) -> Split:
    """The run's own pictures, where they were or in `moved`. Refuses any that changed."""
    try:
        catalogue = read_catalogue((moved or run.data).replace(class_names=None), forget=run.split.forget)
    except OvduError as error:
        if moved:
            raise
        raise OvduError(
            f"Cannot read the run's data. {error} If it has moved, give its new place as DATA."
        ) from error
    return restore_split(run.split, catalogue)
