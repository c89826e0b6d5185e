"""`export`: a checkpoint from a run's edit and its base."""

from pathlib import Path
from typing import get_args

from ovdu.commands.held_out import without_other_takedowns
from ovdu.errors import OvduError, unknown
from ovdu.evaluation.comparison import Comparison
from ovdu.files import write_json
from ovdu.models.loading import load_checkpoint
from ovdu.progress import recorded_warnings
from ovdu.runs.card import copy_licence, write_card
from ovdu.runs.checkpoint import checkpoint_bytes, own_dtype, save_checkpoint
from ovdu.runs.export_folder import held_for_export, replacing
from ovdu.runs.folder import CHECKPOINT, RECORD, require_room
from ovdu.runs.record import FORMAT_VERSION, Checkpoint, Dtype
from ovdu.runs.run import ModelLike, Run, load_split, open_run
from ovdu.settings import Data, source_of, source_values


class Export(Checkpoint):
    folder: Path
    warnings: tuple[str, ...] = ()


def export(
    run: str | Path | Run,
    data: Data | None = None,
    *,
    dtype: Dtype | None = None,
    out: str | Path | None = None,
    base: ModelLike | None = None,
    device: str | None = None,
) -> Export:
    """Rebuild the run's `model/`, or write the checkpoint to the new folder `out`.

    With `dtype`, the file is loaded again and scored on the run's test pictures. `data` and `base` say
    where those have moved to.
    """
    opened = open_run(run)
    if dtype is not None and dtype not in get_args(Dtype):
        raise unknown("dtype", dtype, get_args(Dtype))
    if opened.has_add_ons:
        raise OvduError(
            f"The edit in {opened.folder} is learned prompts, which fit in no ordinary checkpoint. "
            "Give ovdu the run folder as MODEL, or use a method that edits weights."
        )
    own = (opened.folder / CHECKPOINT).resolve()
    target = own if out is None else Path(out).expanduser().resolve()
    moved = source_of(source_values(opened.data) | {"data": data}) if data else None
    split = without_other_takedowns(load_split(opened, moved), opened) if dtype else None

    with held_for_export(target, opened.folder, opened.checkpoint), recorded_warnings() as warnings:
        opened = open_run(opened)  # another export may have finished meanwhile
        loaded = opened.base(base, device=device)
        edited = opened.model(loaded)
        is_converted = dtype not in (None, own_dtype(edited))
        if target == own and is_converted and base is None and not opened.base.is_at_hand(device):
            raise OvduError(
                f"The base model is gone, so {target} is the only exact copy of these weights. "
                "Give a new folder as --out for another dtype."
            )
        with replacing(target, opened.folder, opened.checkpoint) as staging:
            require_room(staging.parent, checkpoint_bytes(edited))
            checkpoint = save_checkpoint(staging, edited, dtype or own_dtype(edited))
            if split:
                comparison = Comparison.of(
                    loaded, load_checkpoint(staging, device=device), split, opened.settings.templates
                )
                checkpoint = checkpoint.model_copy(
                    update={"scores": comparison.after.scores, "drift": comparison.drift}
                )
            record = opened.record.model_copy(
                update={"checkpoint": checkpoint, "format_version": FORMAT_VERSION}
            )
            write_card(staging, record, edited, opened.folder)
            copy_licence(staging, loaded, edited)
        if target == own:
            write_json(opened.folder / RECORD, record)
    folder = opened.folder / CHECKPOINT if out is None else target
    return Export(**dict(checkpoint), folder=folder, warnings=tuple(warnings))
