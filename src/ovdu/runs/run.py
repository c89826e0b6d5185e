"""A finished run, which is the original base and one edit, and loading anything that stands for a model."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from ovdu.data.source import Source, read_catalogue
from ovdu.data.split import Split, restore_split
from ovdu.errors import OvduError
from ovdu.evaluation.evidence import Evidence
from ovdu.evaluation.verdict import PlainAnswer, verdict
from ovdu.models.devices import choose_device
from ovdu.models.edit import apply_saved_edit, read_edit_header, undo_saved_edit
from ovdu.models.loading import adopt, load_checkpoint
from ovdu.models.model import Model
from ovdu.names import matching_choices
from ovdu.runs.checkpoint import weights_sha256
from ovdu.runs.evidence import evidence_of, of_files, read_audit
from ovdu.runs.folder import CHECKPOINT, EDIT, LEDGER, RECORD, UNFINISHED, is_run
from ovdu.runs.ledger_file import with_ledger
from ovdu.runs.migrate import lacks_ledger, with_first_format_gate
from ovdu.runs.record import Base, RunRecord, read_record
from ovdu.settings import source_of, source_values

_RELATED_ABOVE = 0.5
"""The median cosine between two models' matrices is near 1 after an edit, and near 0 for unrelated models."""


class RunBase(Base):
    """`run.base` says which model a run started from, and `run.base()` loads it."""

    folder: Path = Field(exclude=True)

    def __call__(self, moved: "ModelLike | None" = None, *, device: str | None = None) -> Model:
        """The model before any takedown. `moved` says where that is now."""
        return _start_of(open_run(self.folder), moved, device).without_gates()

    def is_at_hand(self, device: str | None = None) -> bool:
        """Whether the base can still be loaded from anywhere but the run's own checkpoint."""
        return _recorded_start(self, device)[0] is not None


class Run(RunRecord):
    """A finished run: what its `run.json` holds, and where it is."""

    base: RunBase
    folder: Path

    @property
    def record(self) -> RunRecord:
        fields = {name: getattr(self, name) for name in RunRecord.model_fields}
        return RunRecord(**fields | {"base": self.base.model_dump()})

    def model(self, base: Model | None = None, *, device: str | None = None) -> Model:
        """The model in `model/`, which may be rounded. Given `base`, the exact edit applied to it."""
        if base is None and (shipped := _shipped(self, device)):
            return shipped
        is_start = base is not None and base.fingerprint == self.base.fingerprint
        start = _start_of(self, base if is_start else None, base.device.type if base else device)
        edited = apply_saved_edit(self.folder / EDIT, start)
        return _with_gates(replace(edited, name=str(self.folder), revision=None), self, start)

    def base_and_model(self, moved: "ModelLike | None", device: str | None) -> tuple[Model, Model]:
        """The base and the exactly edited model, which share their unchanged tensors."""
        base = self.base(moved, device=device)
        return base, self.model(base)

    def source_with(self, changes: Mapping[str, Any]) -> Source:
        """The run's data, with the place or the options that the user has given anew."""
        return source_of(source_values(self.data) | dict(changes))

    @property
    def evidence(self) -> list[Evidence]:
        """Its own test, each check and audit since, and what it inherited."""
        return evidence_of(self, self.folder, read_audit(self.folder)) + of_files(self.folder / CHECKPOINT)

    @property
    def answer(self) -> PlainAnswer:
        """The verdict: what may be done with these weights, by all the evidence."""
        return verdict(self.evidence, self.folder)

    @property
    def fitted_pictures(self) -> set[str]:
        """The hashes of the pictures that the edit is known to have seen."""
        own = (picture.sha256 for picture in (*self.split.train, *self.split.validation))
        return {*own, *self.kept_pictures, *self.also_fitted}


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
    own = {"base": RunBase(**dict(record.base), folder=folder), "edited_fingerprint": header.get("result")}
    return Run(**dict(record) | own, folder=folder)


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


def origin_of(model: ModelLike) -> Run | None:
    """The run that `model` names, or whose `model/` it is."""
    return as_run(model) or run_around(model)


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
        return run.model(device=device)
    return load_checkpoint(str(model), device=device)


def base_and_start(model: ModelLike, revision: str | None, device: str | None) -> tuple[Model, Model]:
    """For a new run on `model`: the original base, and `model` with every edit so far, unrounded."""
    if run := origin_of(model):
        return run.base_and_model(None, device)
    # A model that was loaded from a run has its folder as its name, and only that run can undo a training.
    if isinstance(model, Model):
        run = as_run(model.name)
        if run and run.trained and run.edited_fingerprint == model.fingerprint:
            return run.base_and_model(None, model.device.type)
    loaded = (
        load_checkpoint(str(model), device=device, revision=revision)
        if revision
        else load_model(model, device=device)
    )
    return loaded.without_gates(), loaded


def _shipped(run: Run, device: str | None) -> Model | None:
    """The model in `model/`, or None without that folder. Refuses weights that are not the run's."""
    checkpoint = run.folder / CHECKPOINT
    if run.checkpoint is None or not checkpoint.is_dir():
        return None
    is_recorded = weights_sha256(checkpoint) == run.checkpoint.sha256
    with nullcontext() if is_recorded else suppress(OvduError):
        loaded = replace(load_checkpoint(checkpoint, device=device), name=str(run.folder))
        # An export that was killed before it wrote the record may have left the same tensors in other bytes.
        if loaded.fingerprint == run.edited_fingerprint:
            return _with_gates(loaded, run)
        if is_recorded:
            return loaded
    raise OvduError(
        f"{checkpoint} no longer holds the weights that the run saved. ovdu export {run.folder} rebuilds it."
    )


def _with_gates(edited: Model, run: Run, start: Model | None = None) -> Model:
    path = run.folder / LEDGER
    if not path.exists() and lacks_ledger(run.gates):
        return with_first_format_gate(edited, run.gates[0], start) if start else edited
    if not run.gates or not (run.checkpoint or path.exists()):  # a sweep's job may have none
        return edited
    gated = with_ledger(edited, path)
    return replace(gated, ungated=replace(gated.ungated, name=run.base.name, revision=run.base.revision))


def _start_of(run: Run, moved: ModelLike | None, device: str | None) -> Model:
    """The model that the edit file applies to. If it is gone, it is rebuilt from the run's checkpoint."""
    cause = "that one has other weights"
    if moved is not None:
        start = _matching(run.base, *base_and_start(moved, None, device))
    else:
        start, cause = _recorded_start(run.base, device)
        if not start and (shipped := _shipped(run, device)):
            start = _matching(run.base, undo_saved_edit(run.folder / EDIT, shipped), shipped.without_gates())
            start = start and replace(start, name=run.base.name, revision=run.base.revision)
    if start is None:
        raise OvduError(
            f"The base model of {run.folder} is not at hand: {cause}. Give the model that the run started "
            "from with --base."
        )
    return start if run.is_tiled else start.without_tiles()


def _recorded_start(base: RunBase, device: str | None) -> tuple[Model | None, str]:
    """The model that the record names, or else None and the reason."""
    choose_device(device)
    cause = f"{base.name} is gone, or has changed"
    if Path(base.name).absolute() in (base.folder, base.folder / CHECKPOINT):
        return None, cause
    try:
        return _matching(base, *base_and_start(base.name, base.revision, device)), cause
    except OvduError as error:
        return None, f"{cause}, or cannot be loaded ({error})"


def _matching(base: Base, *models: Model) -> Model | None:
    """An edit may be stored against the original base, or against the run before it."""
    return next((model for model in models if model.fingerprint == base.fingerprint), None)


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


def without_other_takedowns(split: Split, run: Run) -> Split:
    """Leave out of the test the domains that another takedown forgets, since they are not to be retained."""
    names = [name for gate in run.gates for name in gate.name.split("+")]
    taken = set(matching_choices((*names, *(run.earlier.domains if run.earlier else ())), split.domains))
    test = [each for each in split.test if each.domain in split.forget or each.domain not in taken]
    return split.testing_on(test) if any(each.domain not in split.forget for each in test) else split


def load_beside_base(model: ModelLike, base: ModelLike, device: str | None) -> tuple[Model, Model]:
    """The base and the edited model. Refuses a pair whose differences no edit explains."""
    original, edited = load_model(base, device=device), load_model(model, device=device)
    original = original if edited.is_tiled else original.without_tiles()
    remedy = "Give the model that it was made from with --base, in the same library's format."
    ours, theirs = _ends(original), _ends(edited)
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        raise OvduError(
            f"'{edited.name}' does not match the base '{original.name}': they have different architectures. "
            f"{remedy}"
        )
    if original.readout_key != edited.readout_key and _median_cosine(ours, theirs) < _RELATED_ABOVE:
        raise OvduError(
            f"'{edited.name}' does not match the base '{original.name}': their weights are unrelated. "
            f"{remedy}"
        )
    return original, edited


def _ends(model: Model) -> list[Tensor]:
    """The matrices of the first and last layers. An edit may have put blocks between them."""
    tower = model.tower
    tensors = (
        model.weights[name] for part in (tower.stem, tower.blocks[0], tower.end) for name in part.names
    )
    return [tensor for tensor in tensors if tensor.ndim > 1]


def _median_cosine(first: list[Tensor], second: list[Tensor]) -> float:
    pairs = zip(first, second, strict=True)
    return median(
        float(torch.cosine_similarity(a.flatten().cpu(), b.flatten().cpu(), dim=0)) for a, b in pairs
    )
