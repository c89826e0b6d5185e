"""The pictures that an edit got wrong, as a record keeps them."""

from collections.abc import Sequence

from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.evaluation.evidence import Side
from ovdu.evaluation.outcomes import Outcomes
from ovdu.scoring.metrics import Figures


class Mistake(Figures):
    """A picture that was missed or lost."""

    name: str
    sha256: str
    kind: str
    """Its domain, or what kind of built-in picture it is."""
    side: Side
    """Where it belongs."""
    partly: bool = False
    """Of a stored run alone: it was blanked in part, and counted as neither right nor wrong."""
    built_in: bool = False
    blank: str = ""
    """Where some tokens are blank and some are not: a 1 or a 0 for each token of the whole picture's view."""

    @property
    def counts(self) -> bool:
        """What is left of a picture to forget can be read, while one to keep may have changed little."""
        return self.side == "forget" or not self.partly


def mistakes_in(
    outcomes: Outcomes, samples: Sequence[Sample], is_forget: Tensor, *, built_in: bool = False
) -> tuple[Mistake, ...]:
    """Worst first."""
    rows = zip(outcomes.each, is_forget.tolist(), samples, strict=True)
    wrong = sorted((row for row in rows if row[0].is_wrong(row[1])), key=lambda row: -row[0].error(row[1]))
    return tuple(
        Mistake(
            name=sample.name,
            sha256=sample.sha256,
            kind=sample.domain,
            side="forget" if forget else "retain",
            built_in=built_in,
            blank=region(outcome.blank),
        )
        for outcome, forget, sample in wrong
    )


def region(blank: Tensor) -> str:
    """`Mistake.blank`, from (tiles, tokens). A processor that cuts tiles gives the whole picture last."""
    return "".join("01"[each] for each in blank[-1].tolist()) if blank.any() and not blank.all() else ""
