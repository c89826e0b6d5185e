"""`amend`: pin pictures to a side, or lift a gate, using only what a run stored."""

import time
from collections.abc import Mapping, Sequence

import torch

from ovdu.commands import arguments
from ovdu.commands.arguments import absolute, listed, takes
from ovdu.commands.checked_sets import distinct, require_one_side_each
from ovdu.commands.execution import Result, describe_weights, measure, measure_built_in, save
from ovdu.commands.inheriting import Change
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import require_readable
from ovdu.data.split import Split
from ovdu.errors import OvduError
from ovdu.evaluation.comparison import Comparison
from ovdu.evaluation.metrics import Scores
from ovdu.evaluation.outcomes import Outcomes
from ovdu.methods.gate.amending import lifted, pinned
from ovdu.methods.gate.ledger import ledger_of, ungated, with_gates
from ovdu.names import match_name, matching_choices
from ovdu.progress import note, recorded_notes, recorded_warnings
from ovdu.runs.checkpoint import checkpoint_bytes
from ovdu.runs.folder import claimed, require_room
from ovdu.runs.record import Measurements, RunLog, RunRecord
from ovdu.runs.run import Run, load_split, open_run, without_other_takedowns


@takes(arguments.Amend)
def amend(asked: arguments.Amend) -> Run:
    """Write a new run to `out`, in which the pictures or folders `must_forget` and `must_keep` are pinned.

    `failed` also pins what the run's failed checks got wrong. Pins go to the latest gate, or to the one named
    `gate`. The gates named in `remove` are lifted.
    """
    parent, folder, started = open_run(asked.run), absolute(asked.out), time.perf_counter()
    remove = [asked.remove] if isinstance(asked.remove, str) else asked.remove
    names = _gate_names(parent, remove)
    removed = {match_name("gate", name, names) for name in remove}
    left = [name for name in names if name not in removed]
    if folder.resolve().is_relative_to(parent.folder.resolve()):
        raise OvduError(
            f"An amendment leaves {parent.folder} as it is. Give a new folder outside it as --out."
        )
    missed, lost = _failed(parent) if asked.failed else ([], [])
    forget = distinct(require_readable([*listed(asked.must_forget), *missed]))
    keep = distinct(require_readable([*listed(asked.must_keep), *lost]))
    require_one_side_each(forget, keep, "Pinned")
    if not (removed or forget or keep):
        raise OvduError("There is nothing to amend. Give --must-forget, --must-keep or --remove.")
    if (forget or keep) and not left:
        raise OvduError("No gate would be left to hold the pins. Leave them out, or --remove fewer gates.")
    target = match_name("gate", asked.gate, left) if asked.gate else left[-1] if left else ""
    with claimed(folder), recorded_warnings() as warnings, recorded_notes() as notes:
        original = parent.base(asked.base, device=asked.device)
        before = parent.model(original)
        require_room(folder, checkpoint_bytes(before))
        ledger = lifted(ungated(before), ledger_of(before), removed)
        if forget or keep:
            edited = pinned(ungated(before), ledger, target, forget, keep)
        else:
            edited = with_gates(before, ledger)
        pins = dict.fromkeys(forget, True) | dict.fromkeys(keep, False)
        hashes = {sample.sha256: is_forget for sample, is_forget in pins.items()}
        # A lifted gate's pictures say nothing about the takedowns that remain, if there are any.
        is_obsolete = parent.takedown not in left and edited.fingerprint != original.fingerprint
        split = None if is_obsolete else _test_pictures(parent, hashes)
        comparison = Comparison.of(original, edited, split, parent.settings.templates) if split else None
        change = Change(parent, original, before, edited, hashes)
        inherited, changed_sides = change.inherit(pins, is_retested=comparison is not None)
        measurements = _measured_again(change, comparison) if comparison else _unmeasured(change)
        general = tuple(change.general())  # before the log, which takes the notes that this may give
        log = RunLog(
            general=general,
            amended=str(parent.folder),
            changed_sides=changed_sides,
            also_fitted=tuple(sorted({*hashes, *parent.also_fitted})),
            warnings=tuple(warnings),
            notes=(*parent.data_notes, *notes),
            seconds={"edit": time.perf_counter() - started, "scoring": 0.0},
        )
        record = RunRecord.of(parent, describe_weights(original, edited, parent), measurements, log)
        save(Result(record, original, before, edited, comparison, inherited), folder, with_checkpoint=True)
    return open_run(folder)


def _gate_names(run: Run, remove: Sequence[str]) -> list[str]:
    """The run's gates. Refuses a run that has none, and a request to lift a trained edit."""
    gates, trained = [gate.name for gate in run.gates], [each.name for each in run.trained]
    for name in remove:
        if (
            trained
            and (not gates or matching_choices([name], trained))
            and not matching_choices([name], gates)
        ):
            raise OvduError(
                f"'{name}' is not a gate of {run.folder}, and trained edits cannot be lifted. Go back to the "
                "model or run from before that edit, and repeat the takedowns that should stay."
            )
    if not (gates and run.checkpoint):
        raise OvduError(
            f"{run.folder} has no ledger of gates to amend. Its edit can stay as a fixed layer under a new "
            f"gate: ovdu unlearn DATA --forget NAME --model {run.folder} --out RUN"
        )
    return gates


def _failed(run: Run) -> tuple[list[str], list[str]]:
    """The missed and the lost pictures of each set that failed a check."""
    sets = [
        each for found in run.evidence if found.source == "check" for each in found.sets if not each.passed
    ]
    missed, lost = (
        [each.files[key] for each in sets if each.side == side for key in each.mistaken]
        for side in ("forget", "retain")
    )
    if not (missed or lost):
        raise OvduError(f"No check of {run.folder} has failed for a wrong picture. Leave out --failed.")
    return missed, lost


def _test_pictures(parent: Run, pins: Mapping[str, bool]) -> Split | None:
    """The parent's test split, or None if its pictures are gone or one side would be empty."""
    try:
        split = without_other_takedowns(load_split(parent), parent)
    except OvduError:
        note("The run's own pictures are no longer at hand, so they were not measured again.")
        return None
    test = _not_overruled(split.test, parent, pins)
    return split.testing_on(test) if len({sample.domain in split.forget for sample in test}) == 2 else None


def _not_overruled(samples: Sequence[Sample], run: Run, pins: Mapping[str, bool]) -> list[Sample]:
    """Leave out the pictures that came out right and are now pinned to the other side on purpose."""
    wrong, forget = {each.sha256 for each in run.mistakes}, run.split.forget
    return [
        each
        for each in samples
        if each.sha256 in wrong or pins.get(each.sha256) != (each.domain not in forget)
    ]


def _measured_again(change: Change, comparison: Comparison) -> Measurements:
    """Pinning a test picture must not improve the figures.

    A pin moves its own picture and not the unseen ones like it, so a picture that was wrong stays wrong.
    """
    parent, split = change.parent, comparison.split
    is_fitted = bool(parent.drift and parent.drift.cross_validated)
    pins = {pin.sha256: pin.forget for gate in change.after.gates for pin in gate.pins}
    recorded = {each.sha256 for each in parent.mistakes if each.counts}
    samples = [*_not_overruled(split.train if is_fitted else (), parent, pins), *split.test]
    is_forget = torch.tensor([sample.domain in split.forget for sample in samples])
    was_wrong = Outcomes.as_served(change.base, change.before, samples, is_forget).wrong(is_forget)
    forecast = {}
    for sample, forget, wrong in zip(samples, is_forget.tolist(), was_wrong.tolist(), strict=True):
        is_recorded = sample.sha256 in recorded
        if is_fitted and wrong and not (forget or is_recorded):
            continue  # an earlier gate takes it on purpose
        stays_wrong = (is_recorded or wrong) if change.shown else is_recorded and (is_fitted or not wrong)
        forecast[sample] = torch.tensor([[forget != stays_wrong]])
    return measure(comparison, parent, forecast, cross_validated=is_fitted)


def _unmeasured(change: Change) -> Measurements:
    """Without the run's own pictures, only the built-in ones can be scored."""
    built_in, lost = measure_built_in(change.base, change.after, change.parent)
    return Measurements(
        split=change.parent.split,
        before=Scores(),
        after=Scores(),
        drift=None,
        ordinary=built_in,
        mistakes=lost,
    )
