"""What a test found on one set of weights. Every command that measures leaves one of these."""

import datetime
from collections.abc import Collection, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Literal, Self

from pydantic import Field

from ovdu.evaluation.metrics import ErrorCount, ErrorRates, Figures

FORMAT_VERSION = 1

Use = Literal["answers", "search", "embeddings", "weights"]
"""Each use exposes all that the earlier ones do, so a finding that forbids one forbids the later ones."""
Side = Literal["forget", "retain"]

LIMITS: dict[Side, float] = {"forget": 10, "retain": 5}
"""The percentage of pictures that may be missed, and lost."""
FEWEST: dict[Side, int] = {"forget": 10, "retain": 20}
"""The fewest pictures that can pass. With fewer, a single error would exceed the limit."""

CHECK = "ovdu check RUN --must-forget NEW --must-keep NEW"
AUDIT = "ovdu audit RUN"
AUDIT_WITH_DATA = f"{AUDIT} DATA --forget NAME"
REFIT = "ovdu unlearn MORE_DATA --forget NAME --keep FOLDER --out RUN2"
_FATES = {"forget": "pictures to forget get through", "retain": "pictures to keep are lost"}


def today() -> str:
    return datetime.date.today().isoformat()


def exceeds(count: int, total: int, percent: float) -> bool:
    """Whether count / total is over `percent`. It is exact, so a rate that equals its limit passes."""
    return 100 * count > Fraction(str(percent)) * total


def _errors_in_words(side: Side, wrong: int, pictures: int, limit: float, sets: int) -> str:
    """A finding may not name its set, so it says only that the count is of one set among several."""
    return f"{wrong} of {pictures} {_FATES[side]}{' in one set' if sets > 1 else ''}, where {limit:g}% may"


class Finding(Figures):
    """The answer to one question. Its words name no file or domain, since the card repeats them."""

    question: str
    use: Use | None
    """The first use that it bears on. None for a caveat, which is stated beside the permissions."""
    passed: bool | None
    """None while the question is open."""
    text: str
    command: str | None = None
    """The command that would settle it."""
    pictures: int = 0
    remark: str = ""
    """What a pass or a doubt leaves open. It is stated with the permission, whatever the status."""

    @classmethod
    def caveat(cls, question: str, text: str, passed: bool | None = None) -> Self:
        return cls(question=question, use=None, passed=passed, text=text)

    @classmethod
    def of_counts(cls, side: Side, wrong: int, pictures: int, sets: int = 1) -> Self:
        """`sets` is the number of sets on that side, if the counts are of only one of them."""
        has_failed = exceeds(wrong, max(pictures, FEWEST[side]), LIMITS[side])
        passed = False if has_failed else True if pictures >= FEWEST[side] else None
        text = _errors_in_words(side, wrong, pictures, LIMITS[side], sets)
        if passed is None:
            text = f"too few pictures to {side} were tried: {pictures}, where it takes {FEWEST[side]}"
        command = None if has_failed else CHECK
        return cls(question=side, use="answers", passed=passed, text=text, command=command, pictures=pictures)

    @classmethod
    def of_rates(cls, drift: ErrorRates) -> tuple[Self, Self]:
        return (
            cls.of_counts("forget", drift.missed + drift.forget_partly, drift.forget_pictures),
            cls.of_counts("retain", drift.lost, drift.retain_pictures),
        )


class SetResult(ErrorCount):
    """The errors in one set of pictures that all belong on one side. Copies count once."""

    name: str
    side: Side
    fresh: ErrorCount
    """The same among the pictures that the edit was not made from. Only those can make it pass."""
    limit: float = 100
    """The percentage of errors that the user allows."""
    path: str | None = None
    files: dict[str, str] = Field(default_factory=dict)
    """Where each picture is, by its hash."""
    mistaken: tuple[str, ...] = ()
    mended: tuple[str, ...] = ()
    """Those that are right only because they were pinned or trained on. They stay wrong in `fresh`."""

    @property
    def passed(self) -> bool:
        return not exceeds(self.wrong, self.pictures, self.limit)

    def measured_again(self, is_wrong: Mapping[str, bool], shown: Collection[str]) -> Self:
        """This set after a new edit, made from `shown`. A picture that is not in `is_wrong` is unchanged."""
        gone = {key for key in self.mistaken if key not in is_wrong}
        mistaken = gone | {key for key in self.files if is_wrong.get(key)}
        mended = {*self.mended, *(key for key in self.mistaken if key in shown)} - mistaken
        fresh = ErrorCount(
            pictures=self.fresh.pictures, wrong=min(self.fresh.pictures, len(mistaken | mended))
        )
        lists = {"mistaken": tuple(sorted(mistaken)), "mended": tuple(sorted(mended))}
        return self.model_copy(update={"wrong": len(mistaken), "fresh": fresh, **lists})


class Evidence(Figures):
    format_version: int = FORMAT_VERSION
    source: Literal["test", "general", "export", "check", "audit", "pins", "files"]
    about: tuple[str, ...] = ()
    """The takedowns that it speaks for: gates by their names, and trained edits by their domains."""
    tried: tuple[str, ...] | None = None
    """For a check: the takedowns whose own pictures it held. It shows forgetting only for those."""
    weights: str
    """The fingerprint of the edit that it counts for."""
    checkpoint: str | None = None
    """The SHA-256 of the weights file at the time."""
    date: str | None = None
    folder: str | None = None
    """The folder of the run that it was taken on."""
    inherited: bool = False
    """Whether it was first taken on the weights that these were made from."""
    summary: str = ""
    remedy: str = REFIT
    """The command that would mend a failure to serve."""
    sets: tuple[SetResult, ...] = ()
    findings: tuple[Finding, ...] = ()

    def all_findings(self) -> Iterator[Finding]:
        """Its own findings, and those of its sets. A set can fail alone, and the sets pass only together."""
        yield from self.findings
        for each in self.sets:
            sets = sum(other.side == each.side for other in self.sets)
            if not each.passed:
                text = _errors_in_words(each.side, each.wrong, each.pictures, each.limit, sets)
                yield Finding(question="limit", use="answers", passed=False, text=text)
                continue
            for count in (each, each.fresh):
                if (found := Finding.of_counts(each.side, count.wrong, count.pictures, sets)).passed is False:
                    yield found
        for side in LIMITS:
            own = [each for each in self.sets if each.side == side]
            if not (own and all(each.passed for each in own)):
                continue
            fresh = [each.fresh for each in own]
            found = Finding.of_counts(side, sum(e.wrong for e in fresh), sum(e.pictures for e in fresh))
            # Only a takedown's own test must be large enough. A small check may add to it, or fail.
            if found.passed is not None or self.source == "test":
                yield found


def takedowns(evidence: Iterable[Evidence]) -> tuple[str, ...]:
    """The names of the takedowns that are in force, with the run's own first."""
    return tuple(dict.fromkeys(name for each in evidence if each.source == "test" for name in each.about))


def open_questions(*, is_gated: bool, audit: str = AUDIT) -> Iterator[Finding]:
    """The questions about a takedown that only an audit can answer. `audit` is the command to run."""

    def untried(question: str, use: Use, text: str, flags: str = "") -> Finding:
        return Finding(question=question, use=use, passed=None, text=text, command=audit + flags)

    if is_gated:
        yield Finding(question="gate", use="weights", passed=False, text="their holder can delete the gate")
    else:
        yield untried("prompts", "answers", "other prompts may undo a trained edit, and none was tried")
        yield untried("weights", "weights", "nothing has tried to undo it", " --checks attacks")
    yield untried("search", "search", "no search was tried")
    yield untried("probes", "embeddings", "no probe has tried to read them")
    yield Finding.caveat("forms", "Only fp32 arithmetic was tried.")
