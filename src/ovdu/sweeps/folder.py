"""The sweep's folder, and `sweep.json`, which lists its jobs so that the sweep can be resumed and grown."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock
from pydantic import BaseModel, Field, field_serializer

from ovdu.commands.job import draw_job
from ovdu.errors import OvduError, a_few
from ovdu.files import write_json
from ovdu.progress import warn
from ovdu.report.means import Labels
from ovdu.runs.folder import RECORD, is_run, writing_to
from ovdu.runs.migrate import migrate_sweep_job
from ovdu.runs.record import read_record, read_stored
from ovdu.sweeps.checking import Planned
from ovdu.sweeps.identity import (
    PICTURES,
    SOURCE,
    Identity,
    describe_differences,
    differences,
    folder_name,
    with_defaults,
)
from ovdu.sweeps.plan import Plan, Printed

FORMAT_VERSION = 1

MANIFEST = "sweep.json"
JOBS = "jobs"
FAILURES = "failures"
SUPERSEDED = "superseded"
LOCKS = ".locks"


class Entry(BaseModel):
    name: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*$")]
    """The name of the job's folder. Variants that resolve to the same job share one."""
    labels: Labels
    identity: Identity
    needs_classes: bool
    """Tables mark the methods that need no class labels."""

    @field_serializer("labels")
    def _by_name(self, labels: Labels) -> dict[str, Any]:
        return labels._asdict()


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    title: str
    printed: tuple[Printed, ...]
    jobs: tuple[Entry, ...]


def is_finished(sweep: Path, name: str) -> bool:
    return (sweep / JOBS / name / RECORD).is_file()


def failure_file(sweep: Path, name: str) -> Path:
    return sweep / FAILURES / f"{name}.txt"


def read_manifest(sweep: Path) -> Manifest:
    return read_stored(sweep / MANIFEST, Manifest, FORMAT_VERSION, "Copy it again.", _completed)


def _completed(stored: dict[str, Any]) -> dict[str, Any]:
    jobs = map(migrate_sweep_job, stored["jobs"])
    return stored | {"jobs": [job | {"identity": with_defaults(job["identity"])} for job in jobs]}


def enrol(sweep: Path, plan: Plan, jobs: Sequence[Planned]) -> list[Entry]:
    """Write the plan to `sweep.json`, under a lock, since several processes may share the folder."""
    _require_own(sweep)
    with writing_to(sweep):
        for name in (LOCKS, JOBS):
            (sweep / name).mkdir(parents=True, exist_ok=True)
        with FileLock(sweep / LOCKS / MANIFEST):
            entries, superseded = reconcile(sweep, jobs)
            for name in superseded:
                (sweep / SUPERSEDED).mkdir(exist_ok=True)
                shutil.rmtree(sweep / SUPERSEDED / name, ignore_errors=True)
                (sweep / JOBS / name).rename(sweep / SUPERSEDED / name)
            manifest = Manifest(title=plan.title, printed=plan.printed, jobs=entries)
            write_json(sweep / MANIFEST, manifest)
    if superseded:
        warn(
            f"A method's source has changed, so its jobs run again. The old ones are in {sweep / SUPERSEDED}."
        )
    return entries


def require_enrolled(sweep: Path, name: str) -> None:
    """Another process's plan may drop a job until its folder exists, so call this once that is claimed."""
    with FileLock(sweep / LOCKS / MANIFEST):
        if all(entry.name != name for entry in read_manifest(sweep).jobs):
            raise OvduError(
                f"Another process has given {sweep} a plan without this job. "
                "Give all processes the same plan, or each plan its own --out."
            )


def reconcile(sweep: Path, jobs: Sequence[Planned]) -> tuple[list[Entry], list[str]]:
    """An entry for each job, and the folders that a method's new source supersedes. Writes nothing.

    A sweep only grows: every job that was begun in it must still be in the plan.
    """
    _require_own(sweep)
    recorded = read_manifest(sweep).jobs if (sweep / MANIFEST).exists() else ()
    begun = {entry.name: entry for entry in recorded if is_run(sweep / JOBS / entry.name)}
    names = {_key(entry.identity): entry.name for entry in begun.values()}
    entries = []
    for job in jobs:
        name = names.setdefault(_key(job.identity), folder_name(job.labels, job.identity))
        needs_classes = job.request.method_settings.needs_classes
        entries.append(
            Entry(name=name, labels=job.labels, identity=job.identity, needs_classes=needs_classes)
        )

    methods = {job.identity["method"] for job in jobs}
    sources = {job.identity[SOURCE] for job in jobs} | {None}
    dropped = [begun[name] for name in sorted(begun.keys() - {entry.name for entry in entries})]
    for entry in dropped:  # only a job whose method is still planned, from an edited file, may be dropped
        if entry.identity.get(SOURCE) in sources or entry.identity.get("method") not in methods:
            new = [job for job, each in zip(jobs, entries, strict=True) if each.name not in begun]
            raise _refusal(sweep, entry, new)
    return entries, [entry.name for entry in dropped]


def _key(identity: Identity) -> str:
    return json.dumps(identity, sort_keys=True)


def _require_own(sweep: Path) -> None:
    if sweep.exists() and not sweep.is_dir():
        raise OvduError(f"{sweep} is a file. Give a new or empty folder as --out.")
    # List before looking for the locks: a process that shares the folder creates those before anything else.
    others = sorted(path.name for path in sweep.glob("[!.]*"))
    if others and not (sweep / LOCKS).exists() and not (sweep / MANIFEST).exists():
        raise OvduError(
            f"{sweep} holds other files, such as {others[0]}. Give a new or empty folder as --out."
        )


def _refusal(sweep: Path, entry: Entry, new: Sequence[Planned]) -> OvduError:
    folder = sweep / JOBS / entry.name
    remedy = "Choose another --out, undo the change, or remove the jobs that you no longer want."
    if not new:
        return OvduError(f"The plan no longer holds the job {folder}, and a sweep only grows. {remedy}")
    nearest = min(
        new, key=lambda job: (job.labels != entry.labels, len(differences(entry.identity, job.identity)))
    )
    difference = describe_differences(entry.identity, nearest.identity)
    if differences(entry.identity, nearest.identity) == [PICTURES] and is_finished(sweep, entry.name):
        drawn = set(draw_job(nearest.request).split.record().pictures)
        if gone := [each.name for each in read_record(folder / RECORD).split.pictures if each not in drawn]:
            difference += f" (changed, or no longer drawn: {a_few(gone)})"
    return OvduError(
        f"{sweep} was made with other settings or data. For its job {entry.name}, {difference}. {remedy} "
        "Where an upgrade of ovdu changed a default, give the earlier value in the plan."
    )
