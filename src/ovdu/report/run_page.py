"""`report.html`: one edit, what it did, and what an audit found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from ovdu.audit.results import Audit
from ovdu.models.generative.readout import NAMING_QUESTION
from ovdu.models.ledger import GateRecord
from ovdu.report.diagnostics import Diagnostics
from ovdu.report.gallery import examples
from ovdu.report.heat_map import class_groups, shade
from ovdu.report.redaction import readable, without_folders, without_names
from ovdu.report.run_plots import domain_colours, drift_histogram, embedding_maps, training_curve
from ovdu.report.templating import render
from ovdu.scoring.comparison import Comparison
from ovdu.scoring.general import GeneralScores
from ovdu.scoring.metrics import FORGOTTEN_BELOW


@dataclass(frozen=True)
class Provenance:
    """How an edit was made. Of a foreign checkpoint, only the base is known."""

    base: str
    method: str | None = None
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    gates: Sequence[GateRecord] = ()
    room_for_gates: int | None = None
    safe_for: str | None = None
    general: Sequence[GeneralScores] = ()
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Under their headings."""


def render_run_page(
    comparison: Comparison, provenance: Provenance, audit: Audit | None, *, with_pictures: bool
) -> str:
    split, diagnostics = comparison.split, Diagnostics.of(provenance.diagnostics)
    warnings = [*provenance.warnings, *((*audit.damage, *audit.warnings) if audit else ())]
    others = diagnostics.others
    if not with_pictures:  # any text that a method records may be a file's name
        warnings = list(map(without_names, warnings))
        others = {key: value for key, value in others.items() if isinstance(value, int | float)}
    colours = domain_colours(split)
    sides = {"Forget": True, "Retain": False} if with_pictures else {}
    return render(
        "run/page.html",
        split=split,
        scores={"Before": comparison.before.scores, "After": comparison.after.scores},
        drift=comparison.drift,
        forgotten_below=FORGOTTEN_BELOW,
        provenance=provenance,
        audit=audit,
        warnings=list(dict.fromkeys(map(without_folders, warnings))),
        notes=list(map(without_folders, provenance.notes)),
        colours=colours,
        class_groups=class_groups(split),
        examples={
            title: row
            for title, forget in sides.items()
            if (row := list(examples(comparison, forget=forget)))
        },
        question=NAMING_QUESTION if comparison.before.model.talks else None,
        maps=embedding_maps(comparison, colours),
        histogram=drift_histogram(comparison),
        diagnostics=diagnostics,
        settings={**provenance.settings, "Diagnostics": others},
        curves={name: training_curve(values) for name, values in diagnostics.curves.items()},
        version=metadata.version("ovdu"),
        shade=shade,
        readable=readable,
        without_folders=without_folders,
    )
