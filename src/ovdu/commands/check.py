"""`check`: pass or fail the checkpoint that ships, on the user's own pictures and limits."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path

from ovdu.commands import arguments
from ovdu.commands.arguments import Paths, absolute, listed, takes
from ovdu.commands.checked_sets import (
    FLAGS,
    CheckedSet,
    GivenSet,
    distinct,
    judge,
    read_sets,
    require_one_side_each,
)
from ovdu.data.catalogue import Sample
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
from ovdu.runs.evidence import HOLDS_LEDGER, add_evidence, of_files, refit_command
from ovdu.runs.folder import CHECKPOINT, require_writable, writing_to
from ovdu.runs.page import renew_answer
from ovdu.runs.run import ModelLike, Run, load_beside_base, load_model, origin_of

_PAGE = "check.html"
_MOST_ATTRIBUTED = 500
"""At most this many pictures are run through each gate's classifier, to see which takedown they test."""
_AGAIN = "ovdu check RUN --again"

_PIN = "ovdu amend {0} --failed --out {1}", "ovdu check {1} --again"
_CHECK_AGAIN = "ovdu check RUN2 --must-forget NEW --must-keep NEW"


class CheckResult(Figures):
    passed: bool
    summary: str
    sets: tuple[CheckedSet, ...]
    page: Path | None = None
    commands: tuple[str, ...] = ()
    """After a fail: the command that mends it, and then the one that checks again."""
    answer: PlainAnswer | None = None
    """The run's verdict, with this check counted."""


@takes(arguments.Check)
def check(asked: arguments.Check) -> CheckResult:
    """Whether a run's `model/`, or any checkpoint, forgets and keeps what it must in each of the paths.

    The result stays with the run, whose answer counts it. The page of the wrong pictures goes to the folder
    `out`, or else to the run's.
    """
    model = asked.model
    run = origin_of(model)
    if folder := absolute(asked.out) if asked.out else None:
        require_writable(folder)
    known = run.evidence if run else []
    earlier = [each for found in known if asked.again and found.source == "check" for each in found.sets]
    forget = list(read_sets(_limits(asked.must_forget, asked.max_missed, earlier, "forget"), "forget"))
    keep = list(read_sets(_limits(asked.must_keep, asked.max_lost, earlier, "retain"), "retain"))
    require_one_side_each(_samples(forget), _samples(keep), "Given")
    given, models = [*forget, *keep], _models(model, run, asked.base, asked.device)
    with_pictures = asked.page_pictures and (run is None or run.settings.page_pictures)
    paths = [each.path for each in given]
    names = distinct_endings(paths) if with_pictures else [f"Set {n + 1}" for n in range(len(paths))]
    # Once pins have mended a set, its other pictures are known to come out right, so they are not new.
    seen = {key for found in known for each in found.sets if each.mended for key in each.files}
    pins = [loose_picture(Path(pin.name)) for gate in (run.gates if run else ()) for pin in gate.pins]
    seen |= run.fitted_pictures if run else set()
    results, sets = zip(*judge(given, names, models, seen, verify(pins)[0]), strict=True)

    has_ledger = bool(of_files(run.folder / CHECKPOINT if run else model))
    stored_in = None
    if run:
        tried = _tried(run, models[0], takedowns(known), _samples(forget))
        evidence = _as_evidence(run, known, results, sets).model_copy(update={"tried": tried})
        stored_in = run if _store(run, evidence, models[1]) else None
    result = CheckResult(
        passed=all(each.passed for each in sets) and not has_ledger,
        summary=" ".join(_summary(sets, has_ledger=has_ledger)),
        sets=sets,
        commands=_next_commands(stored_in, sets),
        answer=stored_in.answer if stored_in else None,
    )
    if folder := folder or (run.folder if run else None):
        try:
            with writing_to(folder):
                _write_page(folder / _PAGE, result, results, given, models[1], with_pictures=with_pictures)
            return result.model_copy(update={"page": folder / _PAGE})
        except OvduError as error:  # a run that is checked before it ships may well be read-only
            warn(f"The page was not written. {error}")
    return result


def _samples(sets: Sequence[GivenSet]) -> list[Sample]:
    return [sample for each in sets for sample in each.samples]


def _limits(paths: Paths, limit: float, earlier: Sequence[SetResult], side: Side) -> dict[str, float]:
    """The limit of each path. One that was checked several times before keeps its strictest limit."""
    own = sorted((each for each in earlier if each.side == side), key=lambda each: -each.limit)
    return {str(each.path): each.limit for each in own} | dict.fromkeys(map(str, listed(paths)), limit)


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


def _tried(run: Run, base: Model, names: Sequence[str], forget: Sequence[Sample]) -> tuple[str, ...] | None:
    """The takedowns to which enough of the pictures to forget belong, or None if the run has only one.

    A check must not clear a takedown that it did not test. Pictures that no gate's own classifier takes
    count for the edits that have no classifier.
    """
    if len(names) < 2:
        return None
    some = sorted(distinct(forget), key=lambda each: each.sha256)[:_MOST_ATTRIBUTED]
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
        remedy=_PIN[0].format("RUN", "RUN2") if _takes_pins(run, sets) else refit_command(run),
    )


def _store(run: Run, evidence: Evidence, shipped: Model) -> bool:
    """Add the check to the run's evidence, and return whether that was possible."""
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
    """Pins can mend a few pictures of a gate. Many pictures, tiles or a trained edit need a new fit."""
    return bool(run.gates) and not run.is_tiled and 0 < _to_mend(sets) <= MOST_PINS


def _to_mend(sets: Sequence[CheckedSet]) -> int:
    return sum(each.wrong for each in sets if exceeds(each.wrong, each.pictures, each.limit))


def _next_commands(run: Run | None, sets: Sequence[CheckedSet]) -> tuple[str, ...]:
    if not (run and _takes_pins(run, sets)):
        return (refit_command(run) if run else REFIT, _CHECK_AGAIN) if _to_mend(sets) else ()
    first = f"{run.folder}-amended"
    new = next(each for each in chain([first], (f"{first}-{n}" for n in count(2))) if not Path(each).exists())
    return tuple(each.format(*map(shlex.quote, (str(run.folder), new))) for each in _PIN)


def _write_page(
    path: Path,
    result: CheckResult,
    sets: Sequence[SetResult],
    given: Sequence[GivenSet],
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
    if not with_pictures and commands and _CHECK_AGAIN not in commands:
        commands = tuple(each.format("RUN", "RUN2") for each in _PIN)
    write_mistakes_page(
        path,
        "The check passed" if result.passed else "The check failed",
        result.summary,
        shown,
        _samples(given),
        shipped.library,
        with_pictures=with_pictures,
        passed=result.passed,
        commands=commands,
        answer=result.answer,
        identity={"Date": today(), "Weights": shipped.fingerprint},
    )
