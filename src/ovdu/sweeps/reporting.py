"""`write_report`: the page of a run, or the page, tables and plots of some sweeps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ovdu.data.catalogue import SIDE_WORDS
from ovdu.errors import OvduError, a_few
from ovdu.evaluation.metrics import Scores
from ovdu.files import read_lines, write_atomically
from ovdu.names import name_key, short_name
from ovdu.progress import recorded_warnings, track, warn, working
from ovdu.report.means import BASE_MODEL, GENERAL, JobResult, Labels, Published
from ovdu.report.sweep_report import report_files
from ovdu.runs.folder import PAGE, RECORD, is_run, writing_to
from ovdu.runs.page import rewrite_page
from ovdu.runs.record import RunRecord, read_record
from ovdu.runs.run import ModelLike
from ovdu.sweeps.folder import JOBS, MANIFEST, Entry, Manifest, failure_file, is_finished, read_manifest
from ovdu.sweeps.identity import PICTURES, describe_differences
from ovdu.sweeps.plan import Printed

_TOLERANCE = 0.5
"""The points by which two jobs' scores of one base may differ, as devices may disagree on a few pictures."""
_WRITTEN = ".ovdu-report"
"""Lists the files of the last report, which are the only ones that the next may replace."""


class Merged(NamedTuple):
    title: str
    outcomes: list[JobResult]
    published: Published
    label_free: set[str]
    """The variants whose method needs no class labels."""


def merge(sweeps: Sequence[Path]) -> Merged:
    """Read the results of several sweeps. A job that more than one of them holds counts once."""
    manifests = {sweep: read_manifest(sweep) for sweep in sweeps}
    conflicting = _conflicting_variants(manifests)
    figures: dict[Labels, dict[str, float]] = defaultdict(dict)
    published: dict[Labels, dict[str, float]] = defaultdict(dict)
    failed, other_bases, label_free = [], [], set()
    for number, (sweep, manifest) in enumerate(manifests.items(), 1):
        for entry in track(manifest.jobs, "Reading jobs"):
            is_done, variant = is_finished(sweep, entry.name), entry.labels.variant
            record = read_record(sweep / JOBS / entry.name / RECORD) if is_done else None
            if not is_done and failure_file(sweep, entry.name).exists():
                failed.append(entry.name)
            # Each job gives two rows: the base model's scores, and the edited model's.
            shown = f"{variant} ({number}: {sweep.name})" if variant in conflicting else variant
            base, edited = (entry.labels._replace(variant=name) for name in (BASE_MODEL, shown))
            before, after = _figures(record) if record else ({}, {})
            if _disagree(before, figures[base]):
                other_bases.append(variant)
            figures[base], figures[edited] = before | figures[base], after | figures[edited]
            if not entry.needs_classes:
                label_free.add(shown)
            for printed, (planned, row) in product(manifest.printed, ((base, base), (entry.labels, edited))):
                if printed.matches(planned):
                    published[row.pooled(over_forget=not printed.forget)] |= _quoted(printed, record)
    if failed:
        warn(f"Jobs that failed: {a_few(failed)}. The sweep's failures/ folder says why.")
    if other_bases:
        warn(
            f"The row '{BASE_MODEL}' does not hold for {a_few(sorted(set(other_bases)))}, whose jobs score "
            "the base model differently, as other templates or pictures do. See each job's own page."
        )
    title = "; ".join(dict.fromkeys(manifest.title or sweep.name for sweep, manifest in manifests.items()))
    outcomes = [JobResult(labels, each or None) for labels, each in figures.items()]
    return Merged(title, outcomes, published, label_free)


def _disagree(first: Mapping[str, float], second: Mapping[str, float]) -> bool:
    return any(abs(first[key] - second[key]) > _TOLERANCE for key in first.keys() & second.keys())


def _conflicting_variants(manifests: dict[Path, Manifest]) -> set[str]:
    """Variants whose name means different things in different sweeps, and must not be averaged."""
    earlier: dict[Labels, Entry] = {}
    conflicting: dict[str, str] = {}
    for manifest in manifests.values():
        of_mean = {labels.pooled(over_forget=True): entry for labels, entry in earlier.items()}
        for new in manifest.jobs:
            if old := earlier.get(new.labels) or of_mean.get(new.labels.pooled(over_forget=True)):
                # The jobs of one mean may differ in their forget set and seed, and so in their pictures.
                free = () if old.labels == new.labels else ("forget", "seed", PICTURES)
                settings = old.identity | {key: new.identity[key] for key in free}
                if difference := describe_differences(settings, new.identity):
                    conflicting.setdefault(new.labels.variant, difference)
        earlier |= {entry.labels: entry for entry in manifest.jobs}
    for variant, difference in conflicting.items():
        warn(f"'{variant}' has a row for each sweep, since they disagree: {difference}.")
    return set(conflicting)


def _figures(record: RunRecord) -> tuple[dict[str, float], dict[str, float]]:
    """Before and after the edit."""
    before, after = _scores(record.before), _scores(record.after)
    for key, general in zip(_general_keys(record), record.general, strict=True):
        before[key], after[key] = general.before, general.after
    if record.drift:
        after |= record.drift.model_dump(include={"misses", "false_alarms"})
        after |= {"edit_seconds": record.seconds["edit"], "changed_weights": record.changed_weights}
    return before, after


def _scores(scores: Scores) -> dict[str, float]:
    found = {
        prefix + key: getattr(part, key)
        for prefix, part in (("", scores), ("seen_", scores.seen), ("unseen_", scores.unseen))
        for key in ("forget_accuracy", "retain_accuracy", "hm")
    } | {"commonest_answer": scores.commonest_answer}
    return {key: value for key, value in found.items() if value is not None}


def _general_keys(record: RunRecord) -> list[str]:
    """`imagenet/val` and `places/val` are told apart by their folders."""
    names = [short_name(each.data) for each in record.general]
    vague = {name for name in names if names.count(name) > 1 or name_key(name) in SIDE_WORDS}
    return [
        GENERAL + ("/".join(Path(each.data).parts[-2:]) if name in vague else name)
        for name, each in zip(names, record.general, strict=True)
    ]


def _quoted(printed: Printed, record: RunRecord | None) -> dict[str, float]:
    figures = {"forget_accuracy": printed.f, "retain_accuracy": printed.r, "hm": printed.hm}
    figures |= zip(_general_keys(record) if record else (), printed.general, strict=False)
    return {key: value for key, value in figures.items() if value is not None}


def write_report(
    *folders: str | Path,
    out: str | Path | None = None,
    base: ModelLike | None = None,
    device: str | None = None,
) -> list[Path]:
    """Merge sweeps into one report, or write each run's own page again. Returns the pages.

    Without `out`, the report goes to `report/` inside a lone sweep, or else in the working directory.
    `base` and `device` concern runs, whose page needs the model.
    """
    paths = list(dict.fromkeys(Path(folder).expanduser().resolve() for folder in folders))
    sweeps = [path for path in paths if (path / MANIFEST).is_file()]
    for path in paths:
        if path not in sweeps and not is_run(path):
            raise OvduError(
                f"{path} is neither a run nor a sweep. Give the --out of ovdu unlearn or ovdu sweep."
            )
    if not paths or 0 < len(sweeps) < len(paths):
        raise OvduError("Give either runs, which keep a page each, or sweeps, which are merged.")
    if not sweeps:
        if out is not None:
            raise OvduError(f"A run's page is the {PAGE} in its own folder. Leave out --out.")
        return [rewrite_page(run, base, device) for run in paths]

    with recorded_warnings() as warnings:
        title, outcomes, published, label_free = merge(sweeps)
    if not any(figures for _, figures in outcomes):
        raise OvduError(f"No job of {sweeps[0]} has finished yet. Run its ovdu sweep command first.")
    default = (sweeps[0] if len(sweeps) == 1 else Path()) / "report"
    folder = Path(default if out is None else out).expanduser().absolute()
    with working("Drawing the report"):
        files = report_files(title, outcomes, published, warnings, label_free)
    _write(folder, files)
    return [folder / PAGE]


def _write(folder: Path, files: Mapping[str, str | bytes]) -> None:
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        present = {path.name for path in folder.iterdir()}
        own = present.intersection(read_lines(folder / _WRITTEN)) if _WRITTEN in present else set()
        if foreign := sorted((present - own) & files.keys()):
            raise OvduError(f"{folder / foreign[0]} is not from an earlier report. Choose another --out.")
        for name in own - files.keys():
            (folder / name).unlink()
        write_atomically(folder / _WRITTEN, "\n".join(files) + "\n")
        for name, content in files.items():
            write_atomically(folder / name, content)
