"""`demo`: both methods on pictures that the package draws itself, each audited."""

from dataclasses import dataclass
from pathlib import Path

from ovdu.commands.audit import audit_model
from ovdu.commands.billboard import BILLBOARD, billboard
from ovdu.commands.unlearn import unlearn
from ovdu.config import DEFAULT_MODEL, DEMO_FOLDER
from ovdu.data.demo import CREDIT, TRAIN_PER_CLASS, write_demo_pictures
from ovdu.errors import OvduError
from ovdu.evaluation.audit.results import Audit
from ovdu.models.model import Model
from ovdu.progress import working
from ovdu.runs.folder import RECORD, refuse_other_files, writing_to
from ovdu.runs.run import ModelLike, Run, load_model, open_run

_METHODS = ("tms", "gate")
_PICTURES = "emoji"


@dataclass(frozen=True)
class Outcome:
    run: Run
    audit: Audit


def demo(
    out: str | Path = DEMO_FOLDER, *, model: ModelLike = DEFAULT_MODEL, device: str | None = None
) -> dict[str, Outcome]:
    """Forget line drawings of emoji with each method. A run that `out` already holds is not made again."""
    folder = Path(out).expanduser().absolute()
    with writing_to(folder):
        refuse_other_files(folder, {_PICTURES, BILLBOARD, *_METHODS})
        write_demo_pictures(folder / _PICTURES)
        (folder / _PICTURES / "CREDIT.txt").write_text(f"{CREDIT}\n")
    base = load_model(model, device=device)
    outcomes = {}
    for method in _METHODS:
        with working(f"Forgetting line drawings with {method}"):
            run = _finished_run(folder, method, base)
            outcomes[method] = Outcome(run, audit_model(run, base=base))
    if not (folder / BILLBOARD).exists():
        with working("Forgetting an emoji inside a photo"), writing_to(folder):
            billboard(base, folder / _PICTURES / "colour").save(folder / BILLBOARD)
    return outcomes


def _finished_run(folder: Path, method: str, base: Model) -> Run:
    if not (folder / method / RECORD).exists():
        return unlearn(
            folder / _PICTURES,
            forget="line_drawing",
            out=folder / method,
            model=base,
            method=method,
            shots=TRAIN_PER_CLASS,
            test_per_cell="all",
            validation_per_cell=0,
        )
    run = open_run(folder / method)
    if run.base.fingerprint != base.fingerprint:
        raise OvduError(f"{folder} holds a demo of another model, {run.base.name}. Choose another --out.")
    return run
