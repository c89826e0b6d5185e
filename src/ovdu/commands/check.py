"""`check`: the checkpoint that ships, on the user's own pictures and limits."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import Field

from ovdu.commands.held_out import load_beside_base
from ovdu.config import MAX_LOST, MAX_MISSED, Settings
from ovdu.data.catalogue import Sample, Skipped
from ovdu.data.copies import copy_groups
from ovdu.data.messages import a_few, describe_skipped
from ovdu.data.pictures import is_transparent, loose_picture, verify
from ovdu.data.readers.walk import picture_files
from ovdu.errors import OvduError
from ovdu.evaluation.evidence import FEWEST, Evidence, Finding, SetResult, Side, today
from ovdu.evaluation.mistakes import Mistake, mistakes_in
from ovdu.evaluation.outcomes import Outcomes
from ovdu.evaluation.verdict import PlainAnswer
from ovdu.gate.amending import MOST_PINS
from ovdu.gate.traces import find_circuit
from ovdu.models.loading import load_checkpoint
from ovdu.models.model import Model
from ovdu.names import distinct_endings
from ovdu.progress import warn
from ovdu.report.mistakes import PictureSet, write_mistakes_page
from ovdu.runs.checkpoint import weights_sha256
from ovdu.runs.evidence_folder import HOLDS_LEDGER, add_evidence, of_files
from ovdu.runs.folder import CHECKPOINT, require_writable, writing_to
from ovdu.runs.publishing import renew_answer
from ovdu.runs.run import ModelLike, Run, as_run, load_model, run_around
from ovdu.scoring.metrics import Figures, Tally

Paths = str | Path | Sequence[str | Path]

_PAGE = "check.html"
_FLAGS: dict[Side, str] = {"forget": "--must-forget", "retain": "--must-keep"}

_PIN = "ovdu amend {0} --failed --out {1}", "ovdu check {1} --again"
_REFIT = (
    "ovdu unlearn DATA_WITH_THE_MISSED --forget NAME --keep FOLDER_OF_THE_LOST --out RUN2",
    "ovdu check RUN2 --must-forget NEW --must-keep NEW",
)


class _Limits(Settings):
    max_missed: float = Field(ge=0, le=100)
    max_lost: float = Field(ge=0, le=100)


class _Given(NamedTuple):
    path: str
    side: Side
    limit: float
    samples: list[Sample]
    unreadable: list[Skipped]


class CheckedSet(Tally):
    path: str
    side: Side
    passed: bool
    copies: int
    """How many more files show one of its `pictures`."""
    mistakes: tuple[Mistake, ...]
    unreadable: tuple[Skipped, ...]


class CheckResult(Figures):
    passed: bool
    summary: str
    sets: tuple[CheckedSet, ...]
    page: Path | None = None
    commands: tuple[str, ...] = ()
    """After a fail: the one that mends it, and then the new check."""
    answer: PlainAnswer | None = None
    """The run's, with this check counted."""


def check(
    model: ModelLike,
    *,
    must_forget: Paths = (),
    must_keep: Paths = (),
    again: bool = False,
    base: ModelLike | None = None,
    max_missed: float = MAX_MISSED,
    max_lost: float = MAX_LOST,
    out: str | Path | None = None,
    page_pictures: bool = True,
    device: str | None = None,
) -> CheckResult:
    """Whether a run's `model/`, or any checkpoint, forgets and keeps what it must, in each of the paths.

    The limits are percentages. `again` adds the paths of the run's earlier checks, with their limits. `base`
    is the model before any takedown, which a run knows. The result stays with the run, whose answer counts
    it. The page of the wrong pictures goes to the folder `out`, or else to the run's.
    """
    limits = _Limits.parse({"max_missed": max_missed, "max_lost": max_lost})
    run = as_run(model) or run_around(model)
    if folder := Path(out).expanduser().absolute() if out else None:
        require_writable(folder)
    known = run.evidence if run else []
    earlier = [each for found in known if again and found.source == "check" for each in found.sets]
    given = [
        *_read(must_forget, "forget", limits.max_missed, earlier),
        *_read(must_keep, "retain", limits.max_lost, earlier),
    ]
    _require_one_side_each(given)
    original, shipped = _models(model, run, base, device)
    with_pictures = page_pictures and (run is None or run.settings.page_pictures)
    names = distinct_endings([each.path for each in given])
    names = names if with_pictures else [f"Set {number + 1}" for number in range(len(given))]
    # The pictures of a set that pins have mended are known to come out right.
    mended = [key for found in known for each in found.sets if each.mended for key in each.files]
    seen = {*mended, *(run.fitted_pictures if run else ())}
    results, sets = zip(
        *(_judge(*each, original, shipped, seen) for each in zip(given, names, strict=True)), strict=True
    )

    failed = sum(not each.passed for each in sets)
    summary = f"{failed or 'None'} of {len(sets)} sets failed."
    if copies := sum(each.copies for each in sets):
        summary += f" {copies} files are copies of others, and each picture counts once."
    if unreadable := sum(len(each.unreadable) for each in sets if each.side == "forget"):
        summary += f" {unreadable} of the files to forget cannot be read, which fails their set."
    if leaks := of_files(run.folder / CHECKPOINT if run else model):
        summary += f" The checkpoint fails, since {HOLDS_LEDGER}. Remove that file."
    result = CheckResult(passed=not (failed or leaks), summary=summary, sets=sets)
    is_kept = run is not None and _keep(run, known, results, shipped)
    update = {
        "commands": _cure(run if is_kept else None, sets),
        "answer": run.answer if run and is_kept else None,
    }
    result = result.model_copy(update=update)
    if folder := folder or (run.folder if run else None):
        try:
            with writing_to(folder):
                _write_page(folder / _PAGE, result, results, given, shipped, with_pictures=with_pictures)
            return result.model_copy(update={"page": folder / _PAGE})
        except OvduError as error:  # a run that is checked before it ships may well be read-only
            warn(f"The page was not written. {error}")
    return result


def _read(paths: Paths, side: Side, limit: float, earlier: Sequence[SetResult]) -> list[_Given]:
    found, limits = [], dict[str, float]()
    for each in sorted(earlier, key=lambda each: -each.limit):
        limits |= {str(each.path): each.limit} if each.side == side else {}
    limits |= dict.fromkeys(map(str, [paths] if isinstance(paths, str | Path) else paths), limit)
    for name in limits:
        path, unlisted = Path(name).expanduser().absolute(), list[Skipped]()
        if not (name and path.exists()):  # an unset variable must not stand for the working directory
            raise OvduError(f"There is no picture or folder at '{name}'. Check the path of {_FLAGS[side]}.")
        samples, damaged = verify(
            map(loose_picture, picture_files(path, unlisted) if path.is_dir() else [path])
        )
        unreadable = unlisted + damaged
        if not samples and not (unreadable and side == "forget"):
            cause = f" that can be read ({describe_skipped(unreadable)})" if unreadable else ""
            raise OvduError(f"{name} holds no pictures{cause}. An empty set would pass any check.")
        found.append(_Given(name, side, limits[name], samples, unreadable))
    if not found:
        raise OvduError(f"A check needs both sides. Give {_FLAGS[side]} PATH.")
    return found


def _require_one_side_each(given: Sequence[_Given]) -> None:
    forget, keep = (
        {sample.sha256: sample.name for each in given if each.side == side for sample in each.samples}
        for side in _FLAGS
    )
    if both := [" = ".join(dict.fromkeys((forget[key], keep[key]))) for key in forget if key in keep]:
        raise OvduError(f"Given both to forget and to keep: {a_few(both)}. Give each picture one side.")


def _models(
    model: ModelLike, run: Run | None, base: ModelLike | None, device: str | None
) -> tuple[Model, Model]:
    """The base, and what the files in `model/` hold, whatever the run recorded of them."""
    if run:
        if not (run.folder / CHECKPOINT).is_dir():
            raise OvduError(f"{run.folder} has no {CHECKPOINT}/ to check. Write it with ovdu export.")
        original = run.base(base, device=device)
        return original, load_checkpoint(run.folder / CHECKPOINT, device=device)
    if base is not None:
        return load_beside_base(model, base, device)
    warn(
        "Without --base, the model is compared with itself less a gate's blocks. Any other edit needs --base."
    )
    loaded = load_model(model, device=device)
    return loaded.without_blocks(find_circuit(loaded) or range(0)), loaded


def _judge(
    given: _Given, name: str, base: Model, shipped: Model, seen: set[str]
) -> tuple[SetResult, CheckedSet]:
    """A picture counts by the worst of its copies. Those that are judged here are added to `seen`."""
    path, side, limit, files, unreadable = given
    samples = list({each.sha256: each for each in reversed(files)}.values())[::-1]
    is_forget = torch.full((len(samples),), side == "forget")
    outcomes, groups = Outcomes.as_served(base, shipped, samples, is_forget).each, defaultdict(list)
    for place, first in enumerate(copy_groups(samples)):
        # Transparent pictures that look alike on white may differ once a library drops their alpha channel.
        groups[-1 - place if is_transparent(samples[place]) else first].append(place)
    places = [
        max(group, key=lambda place: outcomes[place].error(side == "forget")) for group in groups.values()
    ]
    counted = [samples[place] for place in places]
    mistakes = mistakes_in(Outcomes(tuple(outcomes[place] for place in places)), counted, is_forget[places])
    fresh = {
        each.sha256
        for each, group in zip(counted, groups.values(), strict=True)
        if not any(samples[place].sha256 in seen for place in group)
    }
    seen.update(each.sha256 for each in samples)
    counts = {"side": side, "pictures": len(counted), "wrong": len(mistakes)}
    result = SetResult(
        **counts,
        name=name,
        path=str(Path(path).expanduser().absolute()),
        limit=limit,
        unreadable=len(unreadable),
        fresh=Tally(pictures=len(fresh), wrong=sum(each.sha256 in fresh for each in mistakes)),
        files={each.sha256: each.name for each in counted},
        mistaken=tuple(each.sha256 for each in mistakes),
    )
    lists = {"mistakes": mistakes, "unreadable": unreadable}
    return result, CheckedSet(
        **counts, **lists, path=path, passed=result.passed, copies=len(files) - len(counted)
    )


def _keep(run: Run, known: Collection[Evidence], sets: Sequence[SetResult], shipped: Model) -> bool:
    """Whether the check could be left with the run."""
    if not run.checkpoint or weights_sha256(run.folder / CHECKPOINT) != run.checkpoint.sha256:
        warn(f"{CHECKPOINT}/ does not hold the run's weights, so the run's answer does not count this check.")
        return False
    pins = {pin.sha256 for gate in run.gates for pin in gate.pins}
    tried = [{key for each in sets if each.side == side for key in each.files} - pins for side in _FLAGS]
    is_telling = all(each.passed for each in sets) and min(map(len, tried)) >= FEWEST["forget"]
    evidence = Evidence(
        source="check",
        about=tuple(dict.fromkeys(name for each in known if each.source == "test" for name in each.about)),
        weights=run.edited_fingerprint,
        checkpoint=run.checkpoint.sha256,
        date=today(),
        sets=sets,
        findings=[Finding(question="check", use="answers", passed=True, text="")] * is_telling,
    )
    try:
        add_evidence(run.folder, [evidence])
    except OvduError as error:
        warn(f"The run's answer does not count this check, since it could not be stored. {error}")
        return False
    try:
        renew_answer(run, shipped)
    except OvduError as error:
        warn(f"The run's page and card may still show its earlier answer. {error}")
    return True


def _cure(run: Run | None, sets: Sequence[CheckedSet]) -> tuple[str, ...]:
    """Pins mend a few pictures. More than that, a wrong tile or a trained edit needs a new fit."""
    if not (wrong := sum(each.wrong for each in sets if not each.passed)):
        return ()
    if not (run and run.gates and not run.is_tiled and wrong <= MOST_PINS):
        return _REFIT
    first = f"{run.folder}-amended"
    new = next(each for each in chain([first], (f"{first}-{n}" for n in count(2))) if not Path(each).exists())
    return tuple(each.format(*map(shlex.quote, (str(run.folder), new))) for each in _PIN)


def _write_page(
    path: Path,
    result: CheckResult,
    sets: Sequence[SetResult],
    given: Sequence[_Given],
    shipped: Model,
    *,
    with_pictures: bool,
) -> None:
    shown = [
        PictureSet(
            own.name,
            each.side,
            each.mistakes,
            each.pictures,
            each.unreadable,
            each.passed,
            own.limit,
            own.path,
        )
        for own, each in zip(sets, result.sets, strict=True)
    ]
    commands = result.commands
    if not with_pictures and commands not in ((), _REFIT):
        commands = tuple(each.format("RUN", "RUN2") for each in _PIN)
    write_mistakes_page(
        path,
        "The check passed" if result.passed else "The check failed",
        result.summary,
        shown,
        (sample for each in given for sample in each.samples),
        shipped.library,
        with_pictures=with_pictures,
        passed=result.passed,
        commands=commands,
        answer=result.answer,
        identity={"Date": today(), "Weights": shipped.fingerprint},
    )
