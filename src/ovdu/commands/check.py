"""`check`: the checkpoint that ships, on the user's own pictures and limits."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path

from pydantic import Field

from ovdu.commands.checked_sets import FLAGS, CheckedSet, Given, judge, read_sets, require_one_side_each
from ovdu.config import MAX_LOST, MAX_MISSED, Settings
from ovdu.data.pictures import loose_picture, verify
from ovdu.errors import OvduError
from ovdu.evaluation.evidence import (
    FEWEST,
    REFIT,
    Evidence,
    Finding,
    SetResult,
    Side,
    exceeds,
    takedowns,
    today,
)
from ovdu.evaluation.metrics import Figures
from ovdu.evaluation.verdict import PlainAnswer
from ovdu.methods.gate.amending import MOST_PINS
from ovdu.methods.gate.circuit import find_circuit
from ovdu.methods.gate.scanning import taken_by_each
from ovdu.models.loading import load_checkpoint
from ovdu.models.model import Model
from ovdu.names import distinct_endings
from ovdu.progress import warn
from ovdu.report.pictures import PictureSet, write_mistakes_page
from ovdu.runs.checkpoint import weights_sha256
from ovdu.runs.evidence import HOLDS_LEDGER, add_evidence, of_files
from ovdu.runs.folder import CHECKPOINT, require_writable, writing_to
from ovdu.runs.page import renew_answer
from ovdu.runs.run import ModelLike, Run, as_run, load_beside_base, load_model, run_around

Paths = str | Path | Sequence[str | Path]

_PAGE = "check.html"
_MOST_ATTRIBUTED = 500
_AGAIN = "ovdu check RUN --again"

_PIN = "ovdu amend {0} --failed --out {1}", "ovdu check {1} --again"
_REFIT = REFIT, "ovdu check RUN2 --must-forget NEW --must-keep NEW"


class _Limits(Settings):
    max_missed: float = Field(ge=0, le=100)
    max_lost: float = Field(ge=0, le=100)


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
        *read_sets(_limits(must_forget, limits.max_missed, earlier, "forget"), "forget"),
        *read_sets(_limits(must_keep, limits.max_lost, earlier, "retain"), "retain"),
    ]
    require_one_side_each(given)
    models = _models(model, run, base, device)
    with_pictures = page_pictures and (run is None or run.settings.page_pictures)
    paths = [each.path for each in given]
    names = distinct_endings(paths) if with_pictures else [f"Set {n + 1}" for n in range(len(paths))]
    # The other pictures of a set that pins have mended are known to come out right.
    seen = {key for found in known for each in found.sets if each.mended for key in each.files}
    pins = [loose_picture(Path(pin.name)) for gate in (run.gates if run else ()) for pin in gate.pins]
    seen |= run.fitted_pictures if run else set()
    results, sets = zip(*judge(given, names, models, seen, verify(pins)[0]), strict=True)

    has_ledger = bool(of_files(run.folder / CHECKPOINT if run else model))
    keeper = None
    if run:
        tried = _tried(run, models[0], takedowns(known), given)
        evidence = _as_evidence(run, known, results, sets).model_copy(update={"tried": tried})
        keeper = run if _keep(run, evidence, models[1]) else None
    result = CheckResult(
        passed=all(each.passed for each in sets) and not has_ledger,
        summary=" ".join(_summary(sets, has_ledger=has_ledger)),
        sets=sets,
        commands=_cure(keeper, sets),
        answer=keeper.answer if keeper else None,
    )
    if folder := folder or (run.folder if run else None):
        try:
            with writing_to(folder):
                _write_page(folder / _PAGE, result, results, given, models[1], with_pictures=with_pictures)
            return result.model_copy(update={"page": folder / _PAGE})
        except OvduError as error:  # a run that is checked before it ships may well be read-only
            warn(f"The page was not written. {error}")
    return result


def _limits(paths: Paths, limit: float, earlier: Sequence[SetResult], side: Side) -> dict[str, float]:
    """By path. One that was checked several times keeps its strictest."""
    own = sorted((each for each in earlier if each.side == side), key=lambda each: -each.limit)
    typed = map(str, [paths] if isinstance(paths, str | Path) else paths)
    return {str(each.path): each.limit for each in own} | dict.fromkeys(typed, limit)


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


def _summary(sets: Sequence[CheckedSet], *, has_ledger: bool) -> Iterator[str]:
    yield f"{sum(not each.passed for each in sets) or 'None'} of {len(sets)} sets failed."
    if copies := sum(each.copies for each in sets):
        yield f"{copies} files are copies of others, and each picture counts once."
    if unreadable := sum(len(each.unreadable) for each in sets if each.side == "forget"):
        yield f"{unreadable} of the files to forget cannot be read, which fails their set."
    if has_ledger:
        yield f"The checkpoint fails, since {HOLDS_LEDGER}. Remove that file."


def _tried(run: Run, base: Model, names: Sequence[str], given: Sequence[Given]) -> tuple[str, ...] | None:
    """The takedowns that enough of the pictures to forget belong to. None where there is only one.

    Pictures that no gate's own classifier takes count for the edits that have none.
    """
    if len(names) < 2:
        return None
    forget = {sample.sha256: sample for each in given if each.side == "forget" for sample in each.samples}
    some = [forget[key] for key in sorted(forget)[:_MOST_ATTRIBUTED]]
    taken = taken_by_each(run.model(base), some)
    others = set(some).difference(*taken.values())
    return tuple(name for name in names if len(taken.get(name, others)) >= FEWEST["forget"])


def _as_evidence(
    run: Run, known: Sequence[Evidence], results: Sequence[SetResult], sets: Sequence[CheckedSet]
) -> Evidence:
    def finding(question: str, passed: bool | None, text: str = "") -> Finding:
        return Finding(question=question, use="answers", passed=passed, text=text, command=_AGAIN)

    findings, asked = [], {each.question for found in known for each in found.findings}
    for result, checked in zip(results, sets, strict=True):
        # An unreadable file says nothing of the weights. Only a later check of the same path settles it.
        question = f"unreadable in {result.path}:"
        if checked.unreadable and checked.side == "forget":
            text = "a check could not read every file to forget"
            findings.append(finding(f"{question}{len(known)}", None, text))
        else:
            findings += [finding(each, True) for each in sorted(asked) if each.startswith(question)]
    pins = {pin.sha256 for gate in run.gates for pin in gate.pins}
    tried = [{key for each in results if each.side == side for key in each.files} - pins for side in FLAGS]
    if all(each.passed for each in sets) and min(map(len, tried)) >= FEWEST["forget"]:
        findings.append(finding("check", True))
    return Evidence(
        source="check",
        about=takedowns(known),
        weights=run.edited_fingerprint,
        checkpoint=weights_sha256(run.folder / CHECKPOINT),
        date=today(),
        sets=results,
        findings=findings,
        remedy=_PIN[0].format("RUN", "RUN2") if _takes_pins(run, sets) else REFIT,
    )


def _keep(run: Run, evidence: Evidence, shipped: Model) -> bool:
    """Whether the check could be left with the run."""
    if not run.checkpoint or evidence.checkpoint != run.checkpoint.sha256:
        warn(f"{CHECKPOINT}/ does not hold the run's weights, so the run's answer does not count this check.")
        return False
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


def _takes_pins(run: Run, sets: Sequence[CheckedSet]) -> bool:
    """Pins mend a few pictures. More than that, a wrong tile or a trained edit needs a new fit."""
    return bool(run.gates) and not run.is_tiled and 0 < _to_mend(sets) <= MOST_PINS


def _to_mend(sets: Sequence[CheckedSet]) -> int:
    return sum(each.wrong for each in sets if exceeds(each.wrong, each.pictures, each.limit))


def _cure(run: Run | None, sets: Sequence[CheckedSet]) -> tuple[str, ...]:
    if not (run and _takes_pins(run, sets)):
        return _REFIT if _to_mend(sets) else ()
    first = f"{run.folder}-amended"
    new = next(each for each in chain([first], (f"{first}-{n}" for n in count(2))) if not Path(each).exists())
    return tuple(each.format(*map(shlex.quote, (str(run.folder), new))) for each in _PIN)


def _write_page(
    path: Path,
    result: CheckResult,
    sets: Sequence[SetResult],
    given: Sequence[Given],
    shipped: Model,
    *,
    with_pictures: bool,
) -> None:
    shown = [
        PictureSet(
            own.name, own.side, each.mistakes, own.pictures, each.unreadable, each.passed, own.limit, own.path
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
