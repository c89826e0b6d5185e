"""`amend`: pin pictures to a side or lift a gate, from what a run stored."""

import time
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from ovdu.commands.execution import Result, save
from ovdu.commands.measuring import Fields, cross_validated, of_ordinary_pictures, of_pictures, of_weights
from ovdu.data.catalogue import Sample
from ovdu.data.messages import a_few
from ovdu.data.pictures import require_readable
from ovdu.data.split.drawing import Split
from ovdu.errors import OvduError
from ovdu.gate.amending import lifted, pinned
from ovdu.gate.ledger import ledger_of, ungated, with_gates
from ovdu.models.model import Model
from ovdu.names import match_name
from ovdu.progress import note, recorded_notes, recorded_warnings
from ovdu.runs.checkpoint import checkpoint_bytes
from ovdu.runs.folder import claimed, require_room
from ovdu.runs.record import FORMAT_VERSION, Side
from ovdu.runs.run import ModelLike, Run, load_split, open_run
from ovdu.scoring.blanking import Blanking
from ovdu.scoring.comparison import Comparison
from ovdu.scoring.metrics import Scores

Paths = str | Path | Sequence[str | Path]


def amend(
    run: str | Path | Run,
    *,
    out: str | Path,
    must_forget: Paths = (),
    must_keep: Paths = (),
    remove: str | Sequence[str] = (),
    gate: str | None = None,
    base: ModelLike | None = None,
    device: str | None = None,
) -> Run:
    """Write a new run to `out`, in which the pictures or folders `must_forget` and `must_keep` are pinned.

    Pins go to the latest gate, or to the one named `gate`. The gates named in `remove` are lifted.
    """
    parent, folder, started = open_run(run), Path(out).expanduser().absolute(), time.perf_counter()
    names = _gate_names(parent)
    removed = {match_name("gate", name, names) for name in ([remove] if isinstance(remove, str) else remove)}
    left = [name for name in names if name not in removed]
    if folder.resolve().is_relative_to(parent.folder.resolve()):
        raise OvduError(
            f"An amendment leaves {parent.folder} as it is. Give a new folder outside it as --out."
        )
    forget, keep = _pins(must_forget, must_keep)
    if not (removed or forget or keep):
        raise OvduError("There is nothing to amend. Give --must-forget, --must-keep or --remove.")
    if (forget or keep) and not left:
        raise OvduError("No gate would be left to hold the pins. Leave them out, or --remove fewer gates.")
    target = match_name("gate", gate, left) if gate else left[-1] if left else ""
    with claimed(folder), recorded_warnings() as warnings, recorded_notes() as notes:
        original = parent.base(base, device=device)
        before = parent.model(original)
        require_room(folder, checkpoint_bytes(before))
        ledger = lifted(ungated(before), ledger_of(before), removed)
        if forget or keep:
            ledger = pinned(ungated(before), ledger, target, forget, keep)
        edited, pins = with_gates(before, ledger), {sample.sha256 for sample in (*forget, *keep)}
        split = _test_pictures(parent, pins)
        comparison = Comparison.of(original, edited, split, parent.settings.templates) if split else None
        changes = {
            **of_weights(original, edited),
            **(_figures(parent, before, comparison, pins) if comparison else _unmeasured(original, edited)),
            "changed_sides": _changed_sides(
                original, before, edited, [*forget, *keep, *(split.test if split else ())]
            ),
            "format_version": FORMAT_VERSION,
            "general": (),
            "checkpoint": None,
            "coverage": None,
            "earlier": None,
            "also_fitted": tuple(sorted(pins.union(parent.also_fitted))),
            "amended": str(parent.folder),
            "warnings": tuple(warnings),
            "notes": (*parent.data_notes, *notes),
            "seconds": {"edit": time.perf_counter() - started, "scoring": 0.0},
        }
        record = parent.record.model_copy(update=changes)
        save(Result(record, original, before, edited, comparison), folder, with_checkpoint=True)
    return open_run(folder)


def _gate_names(run: Run) -> list[str]:
    if not (run.gates and run.checkpoint):
        raise OvduError(
            f"{run.folder} has no ledger of gates to amend. Its edit can stay as a fixed layer under a new "
            f"gate: ovdu unlearn DATA --forget NAME --model {run.folder} --out RUN"
        )
    return [gate.name for gate in run.gates]


def _pins(must_forget: Paths, must_keep: Paths) -> tuple[list[Sample], list[Sample]]:
    forget, keep = (
        {sample.sha256: sample for sample in require_readable(paths)} for paths in (must_forget, must_keep)
    )
    if both := [
        " = ".join(dict.fromkeys((forget[key].name, keep[key].name))) for key in forget if key in keep
    ]:
        raise OvduError(f"Pinned both to forget and to keep: {a_few(both)}. Give each picture one side.")
    return list(forget.values()), list(keep.values())


def _test_pictures(parent: Run, pins: Collection[str]) -> Split | None:
    """Less those that are now pinned. None where they are gone, or one side would have none."""
    try:
        split = load_split(parent)
    except OvduError:
        note("The run's own pictures are no longer at hand, so they were not measured again.")
        return None
    test = [sample for sample in split.test if sample.sha256 not in pins]
    return split.testing_on(test) if len({sample.domain in split.forget for sample in test}) == 2 else None


def _figures(parent: Run, before: Model, comparison: Comparison, pins: Collection[str]) -> Fields:
    """A heap's pictures were fitted on, so each one that cross-validation got wrong stays wrong."""
    figures, split = of_pictures(comparison), comparison.split
    if not (parent.drift and parent.drift.cross_validated):
        return figures
    samples = [sample for sample in (*split.train, *split.test) if sample.sha256 not in pins]
    is_forget = torch.tensor([sample.domain in split.forget for sample in samples])
    was_wrong = Blanking.as_served(comparison.before.model, before, samples, is_forget).wrong(is_forget)
    mistakes, blank = {each.sha256: each for each in parent.mistakes}, {}
    for sample, forget, wrong in zip(samples, is_forget.tolist(), was_wrong, strict=True):
        if mistake := mistakes.get(sample.sha256):
            blank[sample] = torch.tensor([[each == "1" for each in mistake.blank] or [not forget]])
        elif forget or not wrong:  # or else an earlier gate takes it on purpose
            blank[sample] = torch.tensor([[forget]])
    return figures | cross_validated(blank, comparison, figures)


def _unmeasured(base: Model, edited: Model) -> Fields:
    ordinary, lost = of_ordinary_pictures(base, edited)
    unknown = {"before": Scores(), "after": Scores(), "drift": None, "confidently_wrong": None}
    return unknown | {"ordinary": ordinary, "mistakes": lost}


def _changed_sides(base: Model, before: Model, after: Model, samples: Sequence[Sample]) -> tuple[Side, ...]:
    is_forget = torch.ones(len(samples), dtype=torch.bool)
    was, now = (Blanking.as_served(base, each, samples, is_forget).forgotten for each in (before, after))
    return tuple(Side.of(samples[place].name, bool(now[place])) for place in (was != now).nonzero()[:, 0])
