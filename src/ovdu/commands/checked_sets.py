"""The sets of pictures that `check` is given, and what became of each."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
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


class Given(NamedTuple):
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
    """How many more files show one of its `pictures`."""
    mistakes: tuple[Mistake, ...]
    unreadable: tuple[Skipped, ...]


def read_sets(limits: Mapping[str, float], side: Side) -> Iterator[Given]:
    """`limits` go by path."""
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
        yield Given(name, side, limit, samples, unreadable)


def require_one_side_each(given: Sequence[Given]) -> None:
    forget, keep = (
        {sample.sha256: sample.name for each in given if each.side == side for sample in each.samples}
        for side in FLAGS
    )
    if both := [" = ".join(dict.fromkeys((forget[key], keep[key]))) for key in forget if key in keep]:
        raise OvduError(f"Given both to forget and to keep: {a_few(both)}. Give each picture one side.")


def judge(
    given: Sequence[Given],
    names: Sequence[str],
    models: tuple[Model, Model],
    seen: Collection[str],
    pins: Sequence[Sample],
) -> Iterator[tuple[SetResult, CheckedSet]]:
    """A picture counts by the worst of its copies.

    It is new unless it is in an earlier set, or it or a copy is among the `pins` or the hashes `seen`.
    """
    originals = _originals([*pins, *(sample for each in given for sample in each.samples)])
    known = {originals[key] for key in originals if key in seen}
    for (path, side, limit, files, unreadable), name in zip(given, names, strict=True):
        samples, is_forget = _distinct(files), side == "forget"
        sides = torch.full((len(samples),), is_forget)
        outcomes, groups = Outcomes.as_served(*models, samples, sides).each, defaultdict(list)
        for place, sample in enumerate(samples):
            groups[originals[sample.sha256]].append(place)
        worst = [max(group, key=lambda place: outcomes[place].error(is_forget)) for group in groups.values()]
        counted = [samples[place] for place in worst]
        mistakes = mistakes_in(Outcomes(tuple(outcomes[place] for place in worst)), counted, sides[worst])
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


def _distinct(samples: Sequence[Sample]) -> list[Sample]:
    first: dict[str, Sample] = {}
    for each in samples:
        first.setdefault(each.sha256, each)
    return list(first.values())


def _originals(samples: Sequence[Sample]) -> dict[str, str]:
    """By each hash, that of the first picture which it is a copy of, or else itself.

    Transparent pictures that look alike on white may differ once a library drops their alpha channel.
    """
    opaque = [each for each in _distinct(samples) if not is_transparent(each)]
    firsts = {
        each.sha256: opaque[first].sha256 for each, first in zip(opaque, copy_groups(opaque), strict=True)
    }
    return {each.sha256: firsts.get(each.sha256, each.sha256) for each in samples}
