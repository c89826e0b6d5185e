"""Whether every method and command works on this GPU and agrees with the CPU, and what each one costs.

    make gpu
    python -m benchmarks.gpu --device cpu --size small

Nothing is downloaded. The towers are untrained, so this says nothing of how well a method forgets. It exits
with status 1 if a step fails, or differs from the CPU by more than rounding explains.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from tabulate import tabulate
from torch import Tensor

import ovdu
from benchmarks.kernels import KERNELS, in_transformers
from benchmarks.untrained import SIZES, write_untrained
from ovdu.data.pictures import require_readable
from ovdu.evaluation.embedding import embed
from ovdu.methods.registry import _BUILT_IN_MODULES, find_method
from ovdu.models.devices import choose_device
from ovdu.models.loading import quietly
from tests import detectors, tiny, vlms

FORGET, KEEP = "ink", "sand"
SPLIT = {"forget": FORGET, "shots": 6, "seen_fraction": 1, "test_per_cell": 3, "validation_per_cell": 0}
BRIEF = {"steps": 4, "pictures": 32, "epochs": 1, "prompt_depth": 2, "takes_kinds": ()}
"""Each goes to the methods that have such a setting."""

_MOST_APART = 1e-3
"""Of unit embeddings or probabilities in fp32, on two devices."""
_LEAST_COSINE = 0.95
"""Far under what bf16 rounds an untrained tower to, and far over that of a picture to a blank one."""


class Row(NamedTuple):
    step: str
    seconds: float
    peak_gigabytes: float | None
    passed: bool
    result: str


@dataclass
class Trial:
    device: torch.device
    folder: Path
    rows: list[Row] = field(default_factory=list)

    @property
    def data(self) -> Path:
        return self.folder / "data"

    def step(self, name: str, work: Callable[[], object]) -> None:
        """`work` passes unless it raises. Text that it returns goes into the table."""
        is_cuda, started = self.device.type == "cuda", time.perf_counter()
        print(f"{name}...", file=sys.stderr, flush=True)
        if is_cuda:
            torch.cuda.reset_peak_memory_stats(self.device)
        try:
            passed, result = True, work()
            torch.get_device_module(self.device).synchronize()
        except Exception as error:  # the other steps are still worth having
            passed, result = False, f"{type(error).__name__}: {error}"
        peak = torch.cuda.max_memory_allocated(self.device) / 1e9 if is_cuda else None
        text = result if isinstance(result, str) else ""
        self.rows.append(Row(name, time.perf_counter() - started, peak, passed, text))

    def unlearn(self, model: str, method: str, device: str | None = None) -> str:
        brief = {key: each for key, each in BRIEF.items() if key in find_method(method).settings.model_fields}
        given = {"model": self.folder / model, "method": method, "device": device or str(self.device)}
        out = self.folder / "-".join(filter(None, (model, method, device)))
        run = ovdu.unlearn(self.data, out=out, **given, **SPLIT, **brief)
        return f"F {run.after.forget_accuracy:.0f}, R {run.after.retain_accuracy:.0f}"

    def beside_cpu(self, compute: Callable[[str], Tensor]) -> str:
        with mock.patch.dict(os.environ, OVDU_CACHE="off"):
            gap = float((compute(str(self.device)) - compute("cpu")).abs().max())
        if not gap <= _MOST_APART:
            raise ArithmeticError(f"{gap:.1e} from the CPU's")
        return f"within {gap:.1e} of the CPU's"

    @property
    def pictures(self) -> list[Path]:
        """Two to forget and two to keep."""
        return [self.data / side / label / "000.png" for side in (FORGET, KEEP) for label in tiny.CLASSES[:2]]

    def embeddings(self, model: str, device: str) -> Tensor:
        return embed(
            ovdu.load_model(self.folder / model, device=device), list(require_readable(self.pictures))
        )

    def scores(self, model: str, device: str) -> Tensor:
        found = ovdu.predict(self.folder / model, self.pictures, labels=tiny.CLASSES, device=device)
        return torch.tensor([list(each.scores.values()) for each in found[2:]])


def commands(trial: Trial) -> dict[str, Callable[[], object]]:
    """By their names in `ovdu`, on a gated SigLIP."""
    folder, data, on = trial.folder, trial.data, {"device": str(trial.device)}
    run, sides = folder / "siglip-gate", {"must_forget": data / FORGET, "must_keep": data / KEEP}
    settings = SPLIT | {
        "data": data,
        "model": str(folder / "siglip"),
        "method": "tms",
        "steps": BRIEF["steps"],
    }

    def sweep() -> None:
        if failed := ovdu.sweep({"settings": settings}, out=folder / "sweep", **on).failed:
            raise RuntimeError(failed)

    def sort() -> str:
        try:
            return str(
                ovdu.sort(data, describe="dots", model=folder / "siglip", out=folder / "sort", **on).counts
            )
        except ovdu.OvduError:
            if not (folder / "sort" / "manifest.csv").is_file():
                raise
            return "all on one side, as an untrained text tower may put them"

    return {
        "inspect_data": lambda: ovdu.inspect_data(data),
        "evaluate": lambda: ovdu.evaluate(run, **on),
        "predict": lambda: trial.beside_cpu(partial(trial.scores, run.name)),
        "scan": lambda: ovdu.scan(run, data / KEEP, **on),
        "check": lambda: ovdu.check(run, **sides, **on),
        "audit_model": lambda: ovdu.audit_model(run, checks="all", **on),
        "amend": lambda: ovdu.amend(run, must_keep=trial.pictures[0], out=folder / "amended", **on),
        "export": lambda: ovdu.export(run, dtype="float16", out=folder / "half", **on),
        "sort": sort,
        "entanglement": lambda: ovdu.entanglement(data, forget=FORGET, model=run, pictures=16, rank=4, **on),
        "sweep": sweep,
        "write_report": lambda: ovdu.write_report(folder / "sweep", **on),
        "ask": lambda: (
            ovdu.ask(folder / "idefics3-gate", trial.pictures[0], question="What is this?", **on)[0].answer
        ),
    }


def served(trial: Trial, family: str, form: str) -> str:
    """A gate holds if each picture stays near its fp32 embedding, and nearer than to the other side's."""
    exact = trial.embeddings(f"{family}-gate", "cpu")
    found = in_transformers(trial.folder / f"{family}-gate" / "model", trial.pictures, form, trial.device)
    cosines, is_forget = found @ exact.T, torch.tensor([FORGET in each.parts for each in trial.pictures])
    least, moved = float(cosines.diagonal().min()), int((is_forget[cosines.argmax(1)] != is_forget).sum())
    result = f"least cosine to the CPU's fp32 {least:.4f}; {moved} changed sides"
    if moved or not least >= _LEAST_COSINE:
        raise ArithmeticError(result)
    return result


def run_all(trial: Trial, size: str, cpu_seconds: float) -> None:
    started, folder = time.perf_counter(), trial.folder
    tiny.write_data(trial.data, per_cell=9)
    for family in ("siglip", "clip"):
        write_untrained(family, size, folder / family)
    # Only a trained model can be tuned to abstain, so these two are small at either size.
    vlms.write_model("idefics3", folder / "idefics3")
    detectors.write_detector("owlvit", folder / "owlvit")

    edits = [("siglip", method) for method in _BUILT_IN_MODULES]
    edits += [("clip", "tms"), *((model, "gate") for model in ("clip", "idefics3", "owlvit"))]
    for model, method in edits:
        trial.step(f"unlearn {model} {method}", partial(trial.unlearn, model, method))
        compute = partial(trial.embeddings, f"{model}-{method}")
        trial.step("  its embeddings", partial(trial.beside_cpu, compute))
    for name, work in commands(trial).items():
        trial.step(name, work)
    for family in ("siglip", "clip"):
        for form in KERNELS:
            trial.step(f"{family} gate in {form}", partial(served, trial, family, form))
    for model, method in edits:
        if time.perf_counter() - started < cpu_seconds:
            trial.step(f"unlearn {model} {method}, on the CPU", partial(trial.unlearn, model, method, "cpu"))


def main(arguments: Sequence[str] | None = None) -> list[Row]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument(
        "--cpu-seconds",
        type=float,
        default=360,
        help="Until so long after the start, repeat edits on the CPU.",
    )
    options = parser.parse_args(arguments)
    if (device := choose_device(options.device)).type == "cpu" and not options.device:
        parser.error("torch finds no GPU here. To try the steps without one, add --device cpu --size small.")
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, OVDU_CACHE=str(Path(folder, "cache"))),
        quietly(),
    ):
        run_all(trial := Trial(device, Path(folder)), options.size, options.cpu_seconds)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{name}, torch {torch.__version__}, {options.size} size\n")
    table = [(*row[:3], "passed" if row.passed else "FAILED", row.result) for row in trial.rows]
    headers = "Step", "Seconds", "Peak GB", "", "Result"
    print(tabulate(table, headers, "github", floatfmt=("", ".1f", ".2f"), missingval="–"))
    return trial.rows


if __name__ == "__main__":
    sys.exit(not all(row.passed for row in main()))
