"""A run's `report.html`: the verdict, the pictures that the edit got wrong, and then the figures."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from typing import Annotated, Any, Self

from markupsafe import Markup
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.ticker import MaxNLocator
from pydantic import Field, ValidationError

from ovdu.data.catalogue import Sample
from ovdu.data.split import Split
from ovdu.evaluation.audit.results import Audit
from ovdu.evaluation.comparison import Comparison, GeneralScores
from ovdu.evaluation.evidence import Evidence
from ovdu.evaluation.metrics import Figures
from ovdu.evaluation.outcomes import Mistake
from ovdu.evaluation.verdict import verdict
from ovdu.report.drawing import INK, drawing, inline_svg
from ovdu.report.pictures import by_kind, confident_mistakes, examples, illustrated, pasted_examples
from ovdu.report.templating import render, without_folders, without_names

_HEAD_STARTS, _HEAD_ENDS = "<!-- verdict -->", "<!-- /verdict -->"
_SHADES = LinearSegmentedColormap.from_list("accuracy", ["#fbeee6", "#a9cbe8", "#1d4f8a"])

Percent = Annotated[float, Field(ge=0, le=100)]
Curve = Annotated[list[Annotated[float, Field(gt=-1e100, lt=1e100)] | None], Field(min_length=1)]


class Trial(Figures):
    forget: list[str]
    settings: dict[str, Any]
    hm: Percent | None = None
    error: str | None = None


class Diagnostics(Figures):
    """Those of a method's diagnostics that the page can draw."""

    curves: dict[str, Curve] = Field({}, max_length=12)
    mask_density: Percent | None = None
    mask_density_by_layer: dict[str, Percent] = Field({})
    selection: list[Trial] = Field([])

    @classmethod
    def of(cls, recorded: Mapping[str, Any]) -> Self:
        """A user's method may record anything under these names, so a value of another shape is left out."""
        drawable: dict[str, Any] = {}
        for key in recorded.keys() & cls.model_fields:
            with suppress(ValidationError):
                drawable[key] = getattr(cls.model_validate({key: recorded[key]}), key)
        return cls(**drawable)

    @property
    def winners(self) -> list[Trial]:
        """The first best trial of each round of `--select`. A round varies the same settings."""
        rounds: dict[tuple[tuple[str, ...], ...], list[Trial]] = {}
        for trial in self.selection:
            if trial.hm is not None:
                rounds.setdefault((tuple(trial.forget), tuple(trial.settings)), []).append(trial)
        return [max(trials, key=lambda trial: trial.hm or 0) for trials in rounds.values()]


@dataclass(frozen=True)
class Account:
    """What the page says about an edit. For a checkpoint that is not a run, only the first five are known."""

    base: str
    forget: Sequence[str]
    evidence: Sequence[Evidence]
    identity: Mapping[str, object] = field(default_factory=dict)
    """The names, dates and hashes that tie the page to one set of weights."""
    mistakes: Sequence[Mistake] = ()
    method: str | None = None
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    takedowns: Sequence[Figures] = ()
    gates: Sequence[Figures] = ()
    """The run's record of each takedown in force, and of the gates among them. Only templates read these."""
    blanks_regions: bool | None = None
    general: Sequence[GeneralScores] = ()
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Tables of settings, by their headings."""


def render_run_page(
    account: Account,
    comparison: Comparison | None,
    audit: Audit | None,
    pictures: Iterable[Sample] = (),
    *,
    with_pictures: bool,
) -> str:
    """The mistakes' thumbnails come from `pictures`. Without a `comparison`, nothing was measured."""
    diagnostics = Diagnostics.of(account.diagnostics)
    warnings = [*account.warnings, *((*audit.damage, *audit.warnings) if audit else ())]
    notes = account.notes
    others = {
        key: value for key, value in account.diagnostics.items() if key not in diagnostics.model_fields_set
    }
    if not with_pictures:  # any text that a method records may be a file's name
        warnings, notes = (list(map(without_names, each)) for each in (warnings, notes))
        others = {key: value for key, value in others.items() if isinstance(value, int | float)}
    shown = comparison if with_pictures else None
    split = comparison.split if comparison and comparison.split.classes else None
    return render(
        "run/page.html",
        account=account,
        with_pictures=with_pictures,
        head=_head(account),
        audit=audit,
        warnings=list(dict.fromkeys(map(without_folders, warnings))),
        notes=list(map(without_folders, notes)),
        mistakes=illustrated(
            by_kind(account.mistakes), pictures, shown.after.model.library if shown else None
        ),
        misled=list(confident_mistakes(shown)) if shown else [],
        misled_count=len(comparison.misled) if comparison else 0,
        examples=list(examples(shown)) if shown else [],
        pasted=list(pasted_examples(shown)) if shown and account.blanks_regions else [],
        question=shown and shown.after.model.readout.question,
        split=split,
        scores=comparison and {"Before": comparison.before.scores, "After": comparison.after.scores},
        domains=split and sorted(split.domains, key=lambda domain: domain not in split.forget),
        class_groups=split and _class_groups(split),
        diagnostics=diagnostics,
        settings={**account.settings, "Diagnostics": others},
        curves={name: _training_curve(values) for name, values in diagnostics.curves.items()},
        version=metadata.version("ovdu"),
        shade=_shade,
    )


def with_verdict(page: str, account: Account) -> str | None:
    """Replace only the page's verdict, which needs no model. None if the page has no marked verdict."""
    before, _, rest = page.partition(_HEAD_STARTS)
    _, found, after = rest.partition(_HEAD_ENDS)
    return before + str(_head(account)) + after if found else None


def _head(account: Account) -> Markup:
    head = render("run/verdict.html", account=account, answer=verdict(account.evidence))
    return Markup(_HEAD_STARTS + head + _HEAD_ENDS)


def _shade(accuracy: float) -> str:
    """The CSS of a cell in the heat map. Dark cells get white text."""
    return f"background:{to_hex(_SHADES(accuracy / 100))};color:{'#fff' if accuracy > 70 else INK}"


def _class_groups(split: Split) -> dict[str, list[str]]:
    """The heat map's columns. For a checkpoint that is not a run, nobody knows which classes were seen."""
    groups = {
        "Seen": [label for label in split.classes if label in split.seen],
        "Unseen" if split.seen else "Classes": [label for label in split.classes if label not in split.seen],
    }
    return {title: labels for title, labels in groups.items() if labels}


def _training_curve(values: Sequence[float | None]) -> Markup:
    with drawing(3.2, 1.6) as figure:
        plot, points = figure.subplots(), [float("nan") if each is None else each for each in values]
        plot.plot(range(1, len(values) + 1), points, linewidth=1.3, marker="." if len(values) < 16 else "")
        plot.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        plot.yaxis.set_major_locator(MaxNLocator(3))
        return inline_svg(figure, f"A curve over {len(values)} steps")
