"""Opening a finished run, and any other thing that can stand for a model."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ovdu.audit.results import PlainAnswer
from ovdu.data.source import Source, read_catalogue
from ovdu.data.split.drawing import Split, restore_split
from ovdu.errors import OvduError
from ovdu.gate.sites import without_gates
from ovdu.models.edit import apply_saved_edit, read_edit_header
from ovdu.models.ledger import LEDGER, Ledger
from ovdu.models.loading import IN_MEMORY, adopt, load_checkpoint
from ovdu.models.model import Model
from ovdu.runs.answer import plain_answer
from ovdu.runs.audit_file import read_audit
from ovdu.runs.checkpoint import weights_sha256, with_ledger, with_own_ledger
from ovdu.runs.folder import CHECKPOINT, EDIT, HELD_OUT, RECORD, UNFINISHED, is_run
from ovdu.runs.record import RunRecord, read_record
from ovdu.settings import RunSettings


class Run(RunRecord):
    """A finished run: what its `run.json` holds, and where it is."""

    folder: Path

    @property
    def answer(self) -> PlainAnswer:
        """To "may I ship this?", with what the folder's audit adds."""
        return plain_answer(self, read_audit(self.folder))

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
    header = read_edit_header(folder / EDIT)
    is_bound = record.edited_fingerprint in (None, header.get("result"))
    if not is_bound or header.get("base") != record.base.fingerprint:
        raise OvduError(f"{folder / EDIT} is not the edit that {RECORD} records. Copy the run's own back.")
    return Run(**dict(record), folder=folder)


def as_run(model: ModelLike) -> Run | None:
    """The run that `model` names, if it names one."""
    if isinstance(model, Run) or (isinstance(model, str | Path) and is_run(Path(model).expanduser())):
        return open_run(model)
    return None


def run_around(model: ModelLike) -> Run | None:
    """The run whose `model/` this checkpoint is. Its record says which pictures the edit has seen."""
    if isinstance(model, str | Path):
        folder = Path(model).expanduser()
        folder = folder.absolute() if folder.name == CHECKPOINT else folder.resolve()  # model/ may be a link
        with suppress(OvduError):  # the checkpoint can be used without it
            return open_run(folder.parent) if folder.name == CHECKPOINT else None
    return None


def fitted_pictures(run: Run | None) -> set[str]:
    """The hashes of the pictures that an edit is known to have seen."""
    if run is None:
        return set()
    own = (picture.sha256 for picture in (*run.split.train, *run.split.validation))
    return {*own, *run.kept_pictures, *run.also_fitted}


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
    return with_own_ledger(load_checkpoint(str(model), device=device))


def _load_edited(run: Run, device: str | None) -> Model:
    checkpoint = run.folder / CHECKPOINT
    if run.checkpoint is None or not checkpoint.is_dir():
        return load_base_and_edit(run, device=device)[1]
    if weights_sha256(checkpoint) != run.checkpoint.sha256:
        raise OvduError(
            f"{checkpoint} no longer holds the weights that the run saved. "
            f"ovdu export {run.folder} rebuilds it."
        )
    loaded = load_checkpoint(checkpoint, device=device)
    is_exact = loaded.fingerprint == run.edited_fingerprint
    return _with_gates(loaded, run) if is_exact else with_own_ledger(loaded)


def _with_gates(edited: Model, run: Run) -> Model:
    """The run's own ledger has the evidence that its checkpoint's lacks. A sweep's job has neither."""
    if run.gates and run.checkpoint and not (run.folder / LEDGER).is_file():
        raise OvduError(f"{run.folder} has lost its {LEDGER}. Copy it again.")
    return with_ledger(replace(edited, ledger=Ledger()), run.folder / LEDGER)


def load_base_and_edit(
    run: Run, base: ModelLike | None = None, device: str | None = None
) -> tuple[Model, Model]:
    """The run's base model, or `base` where that has moved, and the same with the run's edit applied."""
    loaded = _load_recorded_base(run, device) if base is None else load_model(base, device=device)
    if loaded.fingerprint != run.base.fingerprint:
        loaded = without_gates(loaded)  # what an amendment starts from
    loaded = as_tiled(loaded, run.settings)
    return loaded, _with_gates(apply_saved_edit(run.folder / EDIT, loaded), run)


def load_measured(run: Run, base: ModelLike | None = None, device: str | None = None) -> tuple[Model, Model]:
    """The same, but of a run that was refitted on everything, the fit that left its test pictures out."""
    loaded, edited = load_base_and_edit(run, base, device)
    return loaded, apply_saved_edit(run.folder / HELD_OUT, edited) if run.coverage else edited


def as_tiled(model: Model, settings: RunSettings) -> Model:
    return model if settings.tiles == "on" else model.without_tiles()


def _load_recorded_base(run: Run, device: str | None) -> Model:
    name = run.base.name
    if name == IN_MEMORY or name == str(run.folder) or (Path(name).is_absolute() and not Path(name).exists()):
        if run.gates and run.checkpoint and (run.folder / CHECKPOINT).is_dir():
            bare = without_gates(_load_edited(run, device))
            if bare.fingerprint == run.base.fingerprint:
                return replace(bare, name=name)
        raise OvduError(
            f"The base model of {run.folder} is no longer at hand: {name}. Say where it is with --base."
        )
    return load_revision(name, run.base.revision, device)


def load_revision(name: str, revision: str | None, device: str | None) -> Model:
    if revision:
        return with_own_ledger(load_checkpoint(name, device=device, revision=revision))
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
