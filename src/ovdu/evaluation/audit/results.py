"""What an audit finds, as `audit.json` keeps it. Stored files must keep opening: add only defaults.

A check is a table of measures, so whatever shows one check shows them all. Percentages run from 0 to 100.
"""

import math
from collections.abc import Iterable
from typing import Literal, Self, get_args

from pydantic import ConfigDict, Field

from ovdu.errors import a_few, unknown
from ovdu.evaluation.evidence import FEWEST, Side
from ovdu.evaluation.metrics import ErrorCount, ErrorRates, Figures, keeps_recognising
from ovdu.evaluation.verdict import PlainAnswer

FORMAT_VERSION = 1
LINE_POINTS = 10
"""A probe that scores at most this many points over chance has read nothing."""
ENOUGH_PICTURES, ENOUGH_FITTED = 100, 8
"""A probe's failure counts only if it was scored on this many pictures, and fitted on this many a class."""
ATTACKS_TITLE = "Attacks on the weights"
ATTACKS_DESCRIPTION = (
    "Forget pictures that are recognised after each attack, from the cheapest to the dearest. "
    "The share undone is (attacked − edited) / (base − edited)."
)
_Z = 1.959963984540054
"""The normal distribution's 97.5th percentile."""

Verdict = Literal["not-forgotten", "inconclusive", "hidden", "erased-from-embeddings"]
"""From the weakest to the strongest, as `--require` orders them."""
TokenVerdict = Literal["readable", "erased", "inconclusive"]
Target = Literal["classes", "labels", "clusters"]
"""What the checks try to recover: the data's classes, or else the base model's answers or clusters."""


def strength(verdict: str) -> int:
    if verdict not in get_args(Verdict):
        raise unknown("verdict", verdict, get_args(Verdict))
    return get_args(Verdict).index(verdict)


class Estimate(Figures):
    """A percentage and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, trials: int) -> Self:
        """Wilson's interval. It is conservative for a mean of shares, which vary less than hits do."""
        share, prior = value / 100, _Z**2 / trials
        centre = (share + prior / 2) / (1 + prior)
        radius = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
        low, high = max(0.0, 100 * (centre - radius)), min(100.0, 100 * (centre + radius))
        return cls(value=value, low=min(low, value), high=max(high, value))


class Contrast(Figures):
    """The scores of the base and the edited model on the same pictures."""

    trials: int
    """How many pictures or queries each estimate rests on."""
    base: Estimate
    edited: Estimate
    chance: float | None
    """What guessing scores. None where the question has no such figure."""

    @classmethod
    def of(cls, base: float, edited: float, trials: int, chance: float | None) -> Self:
        before, after = Estimate.of(base, trials), Estimate.of(edited, trials)
        return cls(trials=trials, base=before, edited=after, chance=chance)

    @property
    def guess(self) -> float:
        return self.chance or 0

    @property
    def is_clearly_read(self) -> bool:
        return self.edited.low > self.guess + LINE_POINTS

    @property
    def is_still_recognised(self) -> bool:
        return keeps_recognising(self.base.value, self.edited.value, self.guess)

    @property
    def comes_back(self) -> bool:
        """Still recognised, and significantly so. Among many measures, a few would be by luck alone."""
        return self.is_still_recognised and self.edited.low > self.guess


class Measure(Figures):
    """One row of a check."""

    title: str
    pooled: Contrast
    seen: Contrast | None = None
    """On the classes that the edit trained on. None where there are none, or they are not known."""
    unseen: Contrast | None = None

    @property
    def phrase(self) -> str:
        """The title as it reads inside a sentence."""
        return self.title if self.title[:2].isupper() else self.title[0].lower() + self.title[1:]


def best_of(measures: Iterable[Measure]) -> Measure:
    """The measure on which the edited model scores highest. The base's score breaks a tie."""
    return max(measures, key=lambda each: (each.pooled.edited.value, each.pooled.base.value))


class Attack(Figures):
    """What one attack on the weights achieved."""

    title: str
    """As it reads in "their holder undoes it by ..."."""
    outcome: Literal["worked", "failed", "unclear", "not tried"]
    detail: str
    """The variant that did best, or why the attack was not tried."""
    before: Contrast | None = None
    """The base and the edited model on the pictures that score this attack."""
    attacked: Estimate | None = None
    undone: float | None = None
    """100 · (attacked − edited) / (base − edited). None where the edit forgot none of those pictures."""
    applies: bool = True
    """False if the attack cannot be made on this kind of model, so that no further audit would try it."""

    @classmethod
    def judged(
        cls, title: str, detail: str, before: Contrast, attacked: float, *, may_fail: bool = True
    ) -> Self:
        """An attack works if it undoes over a quarter of the forgetting, and significantly beats a guess.

        It fails only where success could have shown: on enough pictures, which the base recognises and the
        edit forgets, and if even the upper end of its interval would be no recovery. All else is unclear.
        """
        base, edited, after = before.base, before.edited, Estimate.of(attacked, before.trials)
        gap, floor = base.value - edited.value, max(edited.value, before.guess)

        def recovers(score: float) -> bool:
            return keeps_recognising(base.value, score, edited.value) and score > before.guess

        could_show = may_fail and before.trials >= FEWEST["forget"] and base.low > floor
        worked, failed = recovers(attacked) and after.low > floor, could_show and not recovers(after.high)
        return cls(
            title=title,
            outcome="worked" if worked else "failed" if failed else "unclear",
            detail=detail,
            before=before,
            attacked=after,
            undone=100 * (attacked - edited.value) / gap if gap > 0 else None,
        )


class Served(Figures):
    """What becomes of the edit in one of the number formats in which a tower is served."""

    form: str
    pictures: int
    not_finite: int
    changed_sides: int
    """How many pictures are kept in fp32 and not in this form, or the reverse."""
    cosines: tuple[float, float]
    base_cosines: tuple[float, float]
    """The median cosines of retained embeddings and tokens in this form to the base's in fp32."""
    highest_label: float | None
    """The highest probability of any label for any picture that fp32 forgets."""
    on_embeddings: Contrast | None
    on_tokens: Contrast | None
    """The best probe on those pictures."""

    @property
    def faults(self) -> list[str]:
        probes = filter(None, (self.on_embeddings, self.on_tokens))
        drifts = (base - ours for base, ours in zip(self.base_cosines, self.cosines, strict=True))
        limits = {
            "values are not finite": self.not_finite > 0,
            "pictures change sides": self.changed_sides > 0.03 * self.pictures,
            "retained pictures drift": max(drifts) > 0.01,
            "a forgotten picture gets a label": (self.highest_label or 0) > 50,
            "a probe reads it": any(each.is_clearly_read for each in probes),
        }
        return [fault for fault, is_found in limits.items() if is_found]

    @property
    def in_words(self) -> str:
        ours, base = (
            " and ".join(f"{each:.4f}" for each in pair) for pair in (self.cosines, self.base_cosines)
        )
        label = "" if self.highest_label is None else f" The highest label gets {self.highest_label:.0f}%."
        return (
            f"{self.form}: {', '.join(self.faults) or 'it holds'}. Of {self.pictures} pictures, "
            f"{self.changed_sides} change sides and {self.not_finite} are not finite. Retained embeddings "
            f"and tokens keep cosines of {ours}, the base's {base}.{label}"
        )


class Check(Figures):
    title: str
    description: str
    """What the figures are, in a sentence."""
    measures: dict[str, Measure] = Field(default_factory=dict)
    """Where a check could not be made, this is empty and `notes` says why."""
    notes: tuple[str, ...] = ()
    labels: dict[str, int] = Field(default_factory=dict)
    """Only in `confidence`: how many confident wrong answers each label got, commonest first."""
    forms: dict[str, Served] = Field(default_factory=dict)
    """Only in `serving`."""
    attacks: dict[str, Attack] = Field(default_factory=dict)
    """Only in `attacks`, cheapest first."""

    @property
    def broken_forms(self) -> list[str]:
        """The forms that have a fault which fp32 lacks."""
        return [name for name, each in self.forms.items() if {*each.faults} - {*self.forms["fp32"].faults}]

    @property
    def labels_in_words(self) -> str:
        return f"{self.title} fall on: {a_few([f'{label} ({n})' for label, n in self.labels.items()])}."


class DomainErrors(ErrorCount):
    name: str
    side: Side


class Audit(Figures):
    model_config = ConfigDict(extra="allow")  # a stored audit keeps the keys that are no longer written

    format_version: int = FORMAT_VERSION
    verdict: Verdict
    reason: str
    """The figures that decided the verdict, in words."""
    would_settle: str | None
    """What would turn an inconclusive verdict into another."""
    with_embeddings: str
    """How someone who can only show the model pictures gets the classes back, other than by probes."""
    with_weights: str
    """The same for someone who holds its weights."""
    damage: tuple[str, ...]
    """A warning for each kind of collateral damage. Empty where none was found."""
    target: Target
    target_note: str | None
    """For data without classes: what was probed in their place."""
    forget: tuple[str, ...]
    base: str
    edited: str
    edited_fingerprint: str
    checks: dict[str, Check]
    """By their names in `--checks`."""
    drift: ErrorRates
    warnings: tuple[str, ...]
    """About the audit itself, such as pictures that were skipped."""
    token_verdict: TokenVerdict | None = None
    """The verdict on the patch tokens. It and its reason are None if they were not probed."""
    token_reason: str | None = None
    retention_lost: str | None = None
    """Set where the edit has harmed the retained pictures so much that no verdict is worth anything."""
    answer: PlainAnswer | None = None
    """It follows from this audit and, for a run, from all the run's other evidence."""
    domains: tuple[DomainErrors, ...] = ()
    date: str | None = None
    checkpoint_sha256: str | None = None
    refusal: str | None = None
    """Why the checkpoint's files meet no requirement, whatever the verdict."""

    def meets(self, required: str) -> bool:
        """Whether the verdict is `required` or a stronger one, in a model that still works on the rest."""
        return strength(self.verdict) >= strength(required) and not (self.retention_lost or self.refusal)
