"""The sets of pictures that `check` is given, and what became of each."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ovdu.data.catalogue import Sample, Skipped, describe_skipped
from ovdu.data.copies import copy_groups
from ovdu.data.listing import picture_files
from ovdu.data.pictures import is_transparent, loose_picture, verify
from ovdu.errors import OvduError, a_few
from ovdu.evaluation.evidence import SetResult, Side
from ovdu.evaluation.metrics import ErrorCount
from ovdu.evaluation.outcomes import Mistake, Outcomes, mistakes_in
from ovdu.models.model import Model

FLAGS: dict[Side, str] = {"forget": "--must-forget", "retain": "--must-keep"}


class GivenSet(NamedTuple):
    path: str
    side: Side
    limit: float
    samples: list[Sample]
    unreadable: list[Skipped]


class CheckedSet(ErrorCount):
    path: str
    side: Side
    limit: float
    passed: bool
    copies: int
    """How many further files are copies of the counted `pictures`."""
    mistakes: tuple[Mistake, ...]
    unreadable: tuple[Skipped, ...]


def read_sets(limits: Mapping[str, float], side: Side) -> Iterator[GivenSet]:
    """Read each path of `limits`, which maps it to the percentage of its pictures that may be wrong."""
    if not limits:
        raise OvduError(f"A check needs both sides. Give {FLAGS[side]} PATH.")
    for name, limit in limits.items():
        path, unlisted = Path(name).expanduser().absolute(), list[Skipped]()
        if not (name and path.exists()):  # an unset variable must not stand for the working directory
            raise OvduError(f"There is no picture or folder at '{name}'. Check the path of {FLAGS[side]}.")
        files = picture_files(path, unlisted) if path.is_dir() else [path]
        samples, damaged = verify(map(loose_picture, files))
        unreadable = unlisted + damaged
        if not samples and not (unreadable and side == "forget"):
            cause = f" that can be read ({describe_skipped(unreadable)})" if unreadable else ""
            raise OvduError(f"{name} holds no pictures{cause}. An empty set would pass any check.")
        yield GivenSet(name, side, limit, samples, unreadable)


def require_one_side_each(forget: Iterable[Sample], keep: Iterable[Sample], verb: str) -> None:
    kept = {sample.sha256: sample.name for sample in keep}
    both = (dict.fromkeys((each.name, kept[each.sha256])) for each in distinct(forget) if each.sha256 in kept)
    if names := list(map(" = ".join, both)):
        raise OvduError(f"{verb} both to forget and to keep: {a_few(names)}. Give each picture one side.")


def judge(
    given: Sequence[GivenSet],
    names: Sequence[str],
    models: tuple[Model, Model],
    seen: Collection[str],
    pins: Sequence[Sample],
) -> Iterator[tuple[SetResult, CheckedSet]]:
    """Score each set. Near copies count as one picture, which is wrong if any of them is.

    Only new pictures can speak for the edit. A picture is new unless it is in an earlier set, or it or a
    copy of it is among the `pins` or the hashes `seen`.
    """
    originals = _originals([*pins, *(sample for each in given for sample in each.samples)])
    known = {originals[key] for key in originals if key in seen}
    for (path, side, limit, files, unreadable), name in zip(given, names, strict=True):
        samples, is_forget = distinct(files), side == "forget"
        sides = torch.full((len(samples),), is_forget)
        outcomes, groups = Outcomes.as_served(*models, samples, sides).each, defaultdict(list)
        for index, sample in enumerate(samples):
            groups[originals[sample.sha256]].append(index)
        worst = [max(group, key=lambda index: outcomes[index].error(is_forget)) for group in groups.values()]
        counted = [samples[index] for index in worst]
        mistakes = mistakes_in(Outcomes(tuple(outcomes[index] for index in worst)), counted, sides[worst])
        new = groups.keys() - known
        known |= new
        counts = {"side": side, "limit": limit, "pictures": len(counted), "wrong": len(mistakes)}
        result = SetResult(
            **counts,
            name=name,
            path=str(Path(path).expanduser().absolute()),
            fresh=ErrorCount(
                pictures=len(new), wrong=sum(originals[each.sha256] in new for each in mistakes)
            ),
            files={each.sha256: each.name for each in counted},
            mistaken=tuple(each.sha256 for each in mistakes),
        )
        # Another decoder may read what this one cannot, and nothing shows that it is then forgotten.
        passed = result.passed and not (unreadable and is_forget)
        lists = {"mistakes": mistakes, "unreadable": unreadable}
        yield (
            result,
            CheckedSet(**counts, **lists, path=path, passed=passed, copies=len(files) - len(counted)),
        )


def distinct(samples: Iterable[Sample]) -> list[Sample]:
    """The first of the files that have the same bytes."""
    first: dict[str, Sample] = {}
    for each in samples:
        first.setdefault(each.sha256, each)
    return list(first.values())


def _originals(samples: Sequence[Sample]) -> dict[str, str]:
    """Map each hash to that of the first picture of its group of near copies.

    Transparent pictures are not grouped: two that look alike on white may differ without their alpha channel.
    """
    opaque = [each for each in distinct(samples) if not is_transparent(each)]
    firsts = {
        each.sha256: opaque[first].sha256 for each, first in zip(opaque, copy_groups(opaque), strict=True)
    }
    return {each.sha256: firsts.get(each.sha256, each.sha256) for each in samples}
