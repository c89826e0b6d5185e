"""`write_report`: the page of a run, or the page, tables and plots of some sweeps."""

from collections.abc import Mapping
from pathlib import Path

from ovdu.errors import OvduError
from ovdu.files import read_lines, write_atomically
from ovdu.progress import recorded_warnings, working
from ovdu.report.sweep_report import report_files
from ovdu.runs.folder import PAGE, is_run, writing_to
from ovdu.runs.page import rewrite_page
from ovdu.runs.run import ModelLike
from ovdu.sweeps.folder import MANIFEST
from ovdu.sweeps.merging import merge

_DEFAULT_FOLDER = "report"
_WRITTEN = ".ovdu-report"
"""Lists the files of the last report, which are the only ones that the next may replace."""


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
        title, outcomes, published = merge(sweeps)
    if not any(figures for _, figures in outcomes):
        raise OvduError(f"No job of {sweeps[0]} has finished yet. Run its ovdu sweep command first.")
    default = (sweeps[0] if len(sweeps) == 1 else Path()) / _DEFAULT_FOLDER
    folder = Path(default if out is None else out).expanduser().absolute()
    with working("Drawing the report"):
        files = report_files(title, outcomes, published, warnings)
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
