"""Writing `report.html` into a run's or an audit's folder."""

from pathlib import Path

from ovdu.audit.results import Audit
from ovdu.files import write_atomically
from ovdu.names import short_name
from ovdu.progress import working
from ovdu.report.run_page import Provenance, render_run_page
from ovdu.runs.answer import plain_answer
from ovdu.runs.audit_file import read_audit
from ovdu.runs.folder import PAGE, locked, writing_to
from ovdu.runs.record import RunRecord
from ovdu.runs.run import ModelLike, Run, load_measured, load_split, open_run
from ovdu.scoring.comparison import Comparison


def write_page(
    folder: Path,
    comparison: Comparison,
    record: RunRecord | None,
    audit: Audit | None = None,
    *,
    with_pictures: bool = True,
) -> Path:
    """`record` is None for a foreign checkpoint. Pictures are shown if both it and `with_pictures` allow."""
    provenance = _provenance(record, audit) if record else Provenance(comparison.before.model.name)
    with_pictures = with_pictures and (record is None or record.settings.page_pictures)
    with working("Drawing the page"):
        page = render_run_page(comparison, provenance, audit, with_pictures=with_pictures)
    with writing_to(folder):
        write_atomically(folder / PAGE, page)
    return folder / PAGE


def rewrite_page(run: str | Path | Run, base: ModelLike | None = None, device: str | None = None) -> Path:
    """Write a finished run's page again, with its audit if it has one. `base` says where that has moved."""
    opened = open_run(run)
    with locked(opened.folder):
        audit, split = read_audit(opened.folder), load_split(opened)
        models = load_measured(opened, base, device)
        return write_page(
            opened.folder, Comparison.of(*models, split, opened.settings.templates), opened, audit
        )


def _provenance(record: RunRecord, audit: Audit | None) -> Provenance:
    settings, data = record.settings, record.data
    names = {
        "model": short_name(record.base.name),
        "revision": record.base.revision,
        "method": short_name(str(settings.method)),
        "data": short_name(data.location or "")
        or {domain: short_name(folder) for domain, folder in data.domains.items()},
        "sort_model": settings.sort_model and short_name(settings.sort_model),
        "unlike": settings.unlike if settings.describe else None,
        "tiles": settings.tiles if record.talks else None,
        "general": list(map(short_name, settings.general)),
        "keep": list(map(short_name, settings.keep)),
    }
    run = names | settings.model_dump(exclude=set(names))
    return Provenance(
        base=record.base.name,
        method=settings.method,
        warnings=record.warnings,
        notes=record.notes,
        gates=record.gates,
        room_for_gates=record.room_for_gates,
        safe_for=plain_answer(record, audit).text,
        general=record.general,
        diagnostics={**record.diagnostics, "changed_weights": record.changed_weights},
        settings={
            "Run": {key: value for key, value in run.items() if value not in (None, (), [])},
            "Method": record.method_settings,
            "Versions": record.versions,
        },
    )
