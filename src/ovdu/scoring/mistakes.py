"""The pictures that an edit got wrong, as a record keeps them."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.scoring.blanking import Blanking
from ovdu.scoring.metrics import Figures


class Mistake(Figures):
    """A picture that was missed, lost, or blanked only in part."""

    name: str
    sha256: str
    kind: str
    """Its domain, or what kind of built-in picture it is."""
    side: Literal["forget", "retain"]
    """Where it belongs."""
    partly: bool = False
    built_in: bool = False
    blank: str = ""
    """Where some tokens are blank and some are not: a 1 or a 0 for each token of the whole picture's view."""


def mistakes_in(
    blanking: Blanking, samples: Sequence[Sample], is_forget: Tensor, *, built_in: bool = False
) -> tuple[Mistake, ...]:
    """Worst first: the missed and the lost, and then those that were blanked in part."""
    wrong, partly = blanking.wrong(is_forget), blanking.partly(is_forget)
    badness = blanking.change.where(~is_forget, -blanking.change).tolist()
    places = (wrong | partly).nonzero()[:, 0].tolist()
    return tuple(
        Mistake(
            name=samples[place].name,
            sha256=samples[place].sha256,
            kind=samples[place].domain,
            side="forget" if is_forget[place] else "retain",
            partly=bool(partly[place]),
            built_in=built_in,
            blank=region(blanking.blank[place]),
        )
        for place in sorted(places, key=lambda place: (bool(partly[place]), -badness[place]))
    )


def region(blank: Tensor) -> str:
    """`Mistake.blank`, from (tiles, tokens). A processor that cuts tiles gives the whole picture last."""
    return "".join("01"[each] for each in blank[-1].tolist()) if blank.any() and not blank.all() else ""
