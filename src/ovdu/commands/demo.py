"""`demo`: one takedown, from pictures that the package draws itself to the verdict of an audit."""

from dataclasses import dataclass
from typing import Any

from ovdu.commands import arguments
from ovdu.commands.arguments import absolute, takes
from ovdu.commands.audit import audit_model
from ovdu.commands.unlearn import unlearn
from ovdu.config import DEFAULT_METHOD
from ovdu.data.demo import CREDIT, TRAIN_PER_CLASS, write_demo_pictures
from ovdu.errors import OvduError
from ovdu.evaluation.audit.results import Audit
from ovdu.runs.folder import RECORD, refuse_other_files, writing_to
from ovdu.runs.run import Run, load_model, open_run


@dataclass(frozen=True)
class Outcome:
    run: Run
    audit: Audit


@takes(arguments.Demo)
def demo(asked: arguments.Demo) -> dict[str, Outcome]:
    """Forget line drawings of emoji with the default method, and audit the run. The key is the method's name.

    A run that `out` already holds is audited again, and not made again.
    """
    folder = absolute(asked.out)
    pictures, out = folder / "emoji", folder / DEFAULT_METHOD
    with writing_to(folder):
        if not (credit := pictures / "CREDIT.txt").is_file():
            refuse_other_files(folder, {pictures.name})
        write_demo_pictures(pictures)
        credit.write_text(f"{CREDIT}\n")
    base = load_model(asked.model, device=asked.device)
    if (out / RECORD).exists():
        run = open_run(out)
        if run.base.fingerprint != base.fingerprint:
            raise OvduError(f"{folder} holds a demo of another model, {run.base.name}. Choose another --out.")
    else:
        split: dict[str, Any] = {"shots": TRAIN_PER_CLASS, "test_per_cell": "all", "validation_per_cell": 0}
        run = unlearn(pictures, forget="line_drawing", out=out, model=base, **split)
    return {DEFAULT_METHOD: Outcome(run, audit_model(run, base=base))}
