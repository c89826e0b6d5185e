"""`check`: the checkpoint that ships, on the user's own pictures and limits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from pydantic import Field

from ovdu.commands.held_out import load_beside_base
from ovdu.config import MAX_LOST, MAX_MISSED, Settings
from ovdu.data.catalogue import Sample, Skipped
from ovdu.data.messages import a_few, describe_skipped
from ovdu.data.pictures import loose_picture, verify
from ovdu.data.readers.walk import picture_files
from ovdu.errors import OvduError
from ovdu.models.loading import load_checkpoint
from ovdu.models.model import Model
from ovdu.progress import warn
from ovdu.report.mistakes import PictureSet, write_mistakes_page
from ovdu.runs.folder import CHECKPOINT, require_writable, writing_to
from ovdu.runs.run import ModelLike, Run, as_run, load_model, run_around
from ovdu.scoring.blanking import Blanking
from ovdu.scoring.metrics import Figures, Tally
from ovdu.scoring.mistakes import Mistake, mistakes_in

Paths = str | Path | Sequence[str | Path]
Side = Literal["forget", "retain"]

_PAGE = "check.html"
_FLAGS = {"forget": "--must-forget", "retain": "--must-keep"}


class _Limits(Settings):
    max_missed: float = Field(ge=0, le=100)
    max_lost: float = Field(ge=0, le=100)


class _Given(NamedTuple):
    path: str
    side: Side
    samples: list[Sample]
    unreadable: list[Skipped]


class CheckedSet(Tally):
    path: str
    side: Side
    passed: bool
    mistakes: tuple[Mistake, ...]
    unreadable: tuple[Skipped, ...]


class CheckResult(Figures):
    passed: bool
    summary: str
    sets: tuple[CheckedSet, ...]
    page: Path | None


def check(
    model: ModelLike,
    *,
    must_forget: Paths,
    must_keep: Paths,
    base: ModelLike | None = None,
    max_missed: float = MAX_MISSED,
    max_lost: float = MAX_LOST,
    out: str | Path | None = None,
    page_pictures: bool = True,
    device: str | None = None,
) -> CheckResult:
    """Whether a run's `model/`, or any checkpoint, forgets and keeps what it must, in each of the paths.

    The limits are percentages. `base` is the model before any takedown, which a run knows. The page of the
    wrong pictures goes to the folder `out`, or else to the run's.
    """
    limits = _Limits.parse({"max_missed": max_missed, "max_lost": max_lost})
    run = as_run(model) or run_around(model)
    if folder := Path(out).expanduser().absolute() if out else None:
        require_writable(folder)
    given = [*_read(must_forget, "forget"), *_read(must_keep, "retain")]
    _require_one_side_each(given)
    original, shipped = _models(model, run, base, device)
    blanks_regions = run is None or run.blanks_regions is not False
    sets = tuple(_judge(each, original, shipped, limits, blanks_regions=blanks_regions) for each in given)
    failed = sum(not each.passed for each in sets)
    summary = (
        f"{failed or 'None'} of {len(sets)} sets failed. Each may have {limits.max_missed:g}% of its "
        f"pictures missed, or {limits.max_lost:g}% lost."
    )
    if partly := sum(each.partly for each in sets if each.side == "forget"):
        summary += f" Blanked only in part, and so partly readable: {partly} of the pictures to forget."
    result = CheckResult(passed=not failed, summary=summary, sets=sets, page=None)
    if folder := folder or (run.folder if run else None):
        with_pictures = page_pictures and (run is None or run.settings.page_pictures)
        try:
            with writing_to(folder):
                _write_page(folder / _PAGE, result, given, shipped, with_pictures=with_pictures)
            return result.model_copy(update={"page": folder / _PAGE})
        except OvduError as error:  # a run that is checked before it ships may well be read-only
            warn(f"The page was not written. {error}")
    return result


def _read(paths: Paths, side: Side) -> list[_Given]:
    found = []
    for name in map(str, [paths] if isinstance(paths, str | Path) else paths):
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
        found.append(_Given(name, side, samples, unreadable))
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
    warn("Without --base, only what a gate blanks counts as forgotten or lost. A trained edit needs --base.")
    loaded = load_model(model, device=device)
    return loaded, loaded


def _judge(
    given: _Given, base: Model, shipped: Model, limits: _Limits, *, blanks_regions: bool
) -> CheckedSet:
    """A gate that judges whole pictures blanks part of one only where some of its tiles get through."""
    path, side, samples, unreadable = given
    is_forget = torch.full((len(samples),), side == "forget")
    mistakes = mistakes_in(Blanking.as_served(base, shipped, samples, is_forget), samples, is_forget)
    wrong = sum(not each.partly for each in mistakes)
    counted = wrong if blanks_regions or side == "retain" else len(mistakes)
    is_within = 100 * counted <= len(samples) * (limits.max_missed if side == "forget" else limits.max_lost)
    return CheckedSet(
        path=path,
        side=side,
        pictures=len(samples),
        wrong=wrong,
        partly=len(mistakes) - wrong,
        # Another decoder may read what this one cannot, and nothing shows that it is then forgotten.
        passed=is_within and not (unreadable and side == "forget"),
        mistakes=mistakes,
        unreadable=tuple(unreadable),
    )


def _write_page(
    path: Path, result: CheckResult, given: Sequence[_Given], shipped: Model, *, with_pictures: bool
) -> None:
    sets = [
        PictureSet(
            Path(each.path).resolve().name if with_pictures else f"Set {number}",
            each.side,
            each.mistakes,
            each.pictures,
            each.unreadable,
            each.passed,
        )
        for number, each in enumerate(result.sets, 1)
    ]
    write_mistakes_page(
        path,
        "The check passed" if result.passed else "The check failed",
        result.summary,
        sets,
        (sample for each in given for sample in each.samples),
        shipped.library,
        with_pictures=with_pictures,
        passed=result.passed,
    )
