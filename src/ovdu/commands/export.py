"""`export`: write a checkpoint from a run's edit and its base.

The target folder may hold the only copy of the weights, and files of the user's. So at every moment it holds
either all that it held before, or the new version of each file.
"""

import filecmp
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import cast, get_args

from ovdu.commands import arguments
from ovdu.commands.arguments import takes
from ovdu.errors import OvduError, unknown
from ovdu.evaluation.comparison import Comparison
from ovdu.files import flush, leftovers, partial_path, remove, write_json
from ovdu.models.loading import load_checkpoint
from ovdu.progress import recorded_warnings
from ovdu.runs.card import CARD, copy_licence, is_unmergeable, set_aside, write_card
from ovdu.runs.checkpoint import (
    INDEX,
    checkpoint_bytes,
    own_dtype,
    save_checkpoint,
    weight_files,
    weights_sha256,
)
from ovdu.runs.folder import CHECKPOINT, LEDGER, LOCK, RECORD, held, locked, require_room, writing_to
from ovdu.runs.record import Checkpoint, Dtype
from ovdu.runs.run import load_split, open_run, without_other_takedowns

_VARYING_KEYS = re.compile(rb'"(dtype|torch_dtype|transformers_version)": "[^"]*"')
"""The entries that may differ between two saves of a configuration that nobody has edited."""


class Export(Checkpoint):
    folder: Path
    warnings: tuple[str, ...] = ()


@takes(arguments.Export)
def export(asked: arguments.Export) -> Export:
    """Rebuild the run's `model/`, or write the checkpoint to the new folder `out`.

    With `dtype`, the saved file is loaded again and scored on the run's test pictures.
    """
    opened, data, out, base, device = open_run(asked.run), asked.data, asked.out, asked.base, asked.device
    if (dtype := cast(Dtype | None, asked.dtype)) not in (None, *get_args(Dtype)):
        raise unknown("dtype", str(dtype), get_args(Dtype))
    if opened.has_add_ons:
        raise OvduError(
            f"The edit in {opened.folder} is learned prompts, which fit in no ordinary checkpoint. "
            "Give ovdu the run folder as MODEL, or use a method that edits weights."
        )
    own = (opened.folder / CHECKPOINT).resolve()
    target = own if out is None else Path(out).expanduser().resolve()
    moved = opened.source_with({"data": data}) if data else None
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
            record = opened.record.model_copy(update={"checkpoint": checkpoint})
            write_card(staging, record, edited, opened.folder)
            copy_licence(staging, loaded, edited)
        if target == own:
            write_json(opened.folder / RECORD, record)
    folder = opened.folder / CHECKPOINT if out is None else target
    return Export(**dict(checkpoint), folder=folder, warnings=tuple(warnings))


@contextmanager
def held_for_export(target: Path, run: Path, recorded: Checkpoint | None) -> Iterator[None]:
    """Lock the run's own `model/`, or a folder that is new, empty, or left by an export that was killed."""
    with writing_to(target), ExitStack() as stack:
        if target == (run / CHECKPOINT).resolve():
            stack.enter_context(locked(run))
            _restore(target, recorded)
        else:
            _require_empty(target)
            if target.exists():
                stack.enter_context(locked(target))
            else:
                stack.enter_context(held(target.parent, f".{target.name}{LOCK}"))
            _require_empty(target)
        yield


def _require_empty(target: Path) -> None:
    is_taken = target.is_file() or any(path.name != LOCK for path in target.glob("*"))
    if is_taken and not leftovers(target, target.name):
        raise OvduError(f"{target} already holds something. Give a new or empty folder as --out.")


def _restore(target: Path, recorded: Checkpoint | None) -> None:
    """A writer that was killed may have left the only copy of the weights under a hidden name."""
    if recorded and not target.exists():
        whole = [
            each for each in leftovers(target.parent, target.name) if weights_sha256(each) == recorded.sha256
        ]
        if whole:  # the fullest copy is the one with the user's own files
            max(whole, key=lambda each: len(list(each.iterdir()))).rename(target)


@contextmanager
def replacing(target: Path, run: Path, recorded: Checkpoint | None) -> Iterator[Path]:
    """Give a hidden staging folder. It is renamed to a new `target`, and moved file by file into an old one.

    That way a repository, a mount or a shell inside `target` stays valid, and the weights are never absent.
    """
    home = target if target.exists() else target.parent
    staging = partial_path(home / target.name)
    staging.mkdir(parents=True)
    try:
        remove(*{*leftovers(home, target.name), *leftovers(target.parent, target.name)} - {staging})
        if (target / CARD).is_file() and not is_unmergeable(target / CARD):
            shutil.copyfile(target / CARD, staging / CARD)
        yield staging
        flush(staging)
        if home == target:
            _move_in(staging, target, run, recorded)
        else:
            staging.rename(target)
    finally:
        remove(staging)


def _move_in(staging: Path, target: Path, run: Path, recorded: Checkpoint | None) -> None:
    weights, sha256 = weight_files(target), weights_sha256(target)
    are_ours = (recorded and sha256 == recorded.sha256) or sha256 == weights_sha256(staging)
    new_weights = [*weight_files(staging), staging / INDEX]
    # The weights go first, because a folder that still lacks its configuration is not taken for a model.
    files = sorted(staging.iterdir(), key=lambda file: (file not in new_weights, file.name.endswith(".json")))
    changed = [target / file.name for file in files if file not in new_weights and _was_changed(target, file)]
    set_aside([*([] if are_ours else weights), *changed], run)
    outdated = {target / INDEX, target / LEDGER, *weights} - {target / file.name for file in files}
    for file in files:
        file.replace(target / file.name)
    remove(*outdated)


def _was_changed(target: Path, new: Path) -> bool:
    old = target / new.name
    if not old.is_file() or filecmp.cmp(old, new, shallow=False):
        return False
    if old.name == CARD:
        return is_unmergeable(old)
    return _VARYING_KEYS.sub(b"", old.read_bytes()) != _VARYING_KEYS.sub(b"", new.read_bytes())
