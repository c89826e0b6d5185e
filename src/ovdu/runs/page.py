"""Writing `report.html` and `audit.json`, and bringing a run's page and card up to date with its evidence."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from ovdu.data.builtin import held_out_pictures
from ovdu.errors import OvduError
from ovdu.evaluation.audit.results import Audit
from ovdu.evaluation.comparison import Comparison
from ovdu.evaluation.evidence import Evidence, takedowns
from ovdu.evaluation.metrics import ErrorRates
from ovdu.evaluation.outcomes import mistakes_in
from ovdu.files import write_atomically
from ovdu.models.model import Model
from ovdu.names import short_name
from ovdu.progress import note, working
from ovdu.report.run_page import Account, render_run_page, with_verdict
from ovdu.runs.card import write_card
from ovdu.runs.evidence import AUDIT_RECORD, read_audit, write_audit
from ovdu.runs.folder import CHECKPOINT, PAGE, is_run, locked, require_free, writing_to
from ovdu.runs.record import RunRecord
from ovdu.runs.run import ModelLike, Run, load_split, open_run

_PATIENCE_SECONDS = 3


def write_page(
    folder: Path,
    comparison: Comparison | None,
    record: RunRecord | None,
    evidence: Sequence[Evidence],
    audit: Audit | None = None,
    *,
    with_pictures: bool = True,
) -> Path:
    """`comparison` is None where nothing was measured, and `record` for a foreign checkpoint.

    Pictures are shown only if both `with_pictures` and the run's own settings allow it.
    """
    split = comparison.split if comparison else None
    if record:
        account = _account(record, record.folder if isinstance(record, Run) else folder, evidence)
    elif comparison:
        base, edited = comparison.before.model, comparison.after.model
        identity = {"Weights": edited.fingerprint, "Date": audit and audit.date}
        account = Account(base.name, comparison.split.forget, evidence, identity)
    if comparison and not account.mistakes and (record is None or _agree(record.drift, comparison.drift)):
        found = mistakes_in(comparison.outcomes, comparison.split.test, comparison.is_forget)
        account = replace(account, mistakes=found)
    pictures = [
        *(split.pictures if split else ()),
        *(held_out_pictures() if record and record.ordinary else ()),
    ]
    with_pictures = with_pictures and (record is None or record.settings.page_pictures)
    with working("Drawing the page"):
        page = render_run_page(account, comparison, audit, pictures, with_pictures=with_pictures)
    with writing_to(folder):
        write_atomically(folder / PAGE, page)
    return folder / PAGE


def renew_verdict(run: Run) -> None:
    """Replace the verdict at the top of the page, which needs no model. A page without one is drawn anew."""
    path, evidence = run.folder / PAGE, run.evidence
    page = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    if renewed := with_verdict(page, _account(run, run.folder, evidence)):
        write_atomically(path, renewed)
    else:
        write_page(run.folder, None, run, evidence, read_audit(run.folder))
        note(f"{PAGE} was drawn anew, without pictures or tables. ovdu report {run.folder} adds them.")


def rewrite_page(run: str | Path | Run, base: ModelLike | None = None, device: str | None = None) -> Path:
    """Write a finished run's page again, with its audit if it has one. `base` says where that has moved."""
    opened = open_run(run)
    with locked(opened.folder):
        audit, comparison = read_audit(opened.folder), None
        if opened.drift:
            split, original = load_split(opened), opened.base(base, device=device)
            comparison = Comparison.of(original, opened.model(original), split, opened.settings.templates)
        return write_page(opened.folder, comparison, opened, opened.evidence, audit)


def _agree(recorded: ErrorRates | None, measured: ErrorRates) -> bool:
    """A record may have counts but no list of mistakes. Those found now are shown if their counts agree."""
    counts = attrgetter("missed", "lost", "forget_partly", "retain_partly", "cross_validated")
    return recorded is not None and counts(recorded) == counts(measured)


def _forgotten(record: RunRecord, evidence: Sequence[Evidence]) -> list[str]:
    """A title for each takedown in force: its words if it has any, or else its name."""
    words = {each.name: ", ".join(each.describe) for each in record.takedowns}
    names = [
        name
        for name in dict.fromkeys((*words, *takedowns(evidence)))
        if not (record.is_lifted and name == record.takedown)
    ]
    titles = (words.get(name) or name.replace("+", ", ") for name in names)
    return ["the pictures that were marked" if each == "forget" else each for each in titles] or ["nothing"]


def _account(record: RunRecord, folder: Path, evidence: Sequence[Evidence]) -> Account:
    settings, data = record.settings, record.data
    names = {
        "model": short_name(record.base.name),
        "revision": record.base.revision,
        "method": short_name(str(settings.method)),
        "data": short_name(data.location or "")
        or {domain: short_name(folder) for domain, folder in data.domains.items()},
        "sort_model": settings.sort_model and short_name(settings.sort_model),
        "unlike": settings.unlike if settings.describe else None,
        "general": list(map(short_name, settings.general)),
        "keep": list(map(short_name, settings.keep)),
    }
    run = names | settings.model_dump(exclude=set(names))
    return Account(
        base=record.base.name,
        forget=_forgotten(record, evidence),
        evidence=evidence,
        identity={
            "Run": folder.name,
            "Date": record.date or (record.gates[-1].date if record.gates else None),
            "Checkpoint SHA-256": record.checkpoint and record.checkpoint.sha256,
            "Weights": record.edited_fingerprint,
        },
        mistakes=[each for each in record.mistakes if each.counts],
        method=settings.method,
        warnings=record.warnings,
        notes=record.notes,
        takedowns=record.takedowns,
        gates=record.gates,
        blanks_regions=record.blanks_regions,
        general=record.general,
        diagnostics={**record.diagnostics, "changed_weights": record.changed_weights},
        settings={
            "Run": {key: value for key, value in run.items() if value not in (None, (), [])},
            "Method": dict(sorted(record.method_settings.items())),
            "Versions": record.versions,
        },
    )


def require_audit_folder(folder: Path) -> None:
    """Accept only a new or empty folder, or that of an earlier audit."""
    with writing_to(folder):
        if is_run(folder) or not (folder / AUDIT_RECORD).is_file():
            require_free(folder)


def open_audit_folder(folder: Path, edited: Model) -> None:
    """Make the folder. A new audit replaces one of the same model, never one of another."""
    if (earlier := read_audit(folder)) and earlier.edited_fingerprint != edited.fingerprint:
        raise OvduError(f"{folder} holds the audit of another model. Give a new or empty folder as --out.")
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)


def store_audit(
    folder: Path,
    audit: Audit,
    comparison: Comparison,
    run: Run | None,
    evidence: Sequence[Evidence],
    *,
    with_pictures: bool,
) -> None:
    """`run` is the one whose own pictures were audited."""
    with locked(folder), writing_to(folder):
        if not (run and folder == run.folder):  # another command may have taken it meanwhile
            require_audit_folder(folder)
            open_audit_folder(folder, comparison.after.model)
        write_audit(folder, audit)
        write_page(folder, comparison, run, evidence, audit, with_pictures=with_pictures)


def renew_answer(run: Run, edited: Model) -> None:
    """Update the verdict on the run's page and its card, after new evidence was stored."""
    with locked(run.folder, wait=_PATIENCE_SECONDS), writing_to(run.folder):
        run = open_run(run)  # an export may have replaced the checkpoint meanwhile
        renew_verdict(run)
        if run.checkpoint and (run.folder / CHECKPOINT).is_dir():
            write_card(run.folder / CHECKPOINT, run, edited, run.folder)
