"""ovdu beside a plain PyTorch loop on the processor: time by phase, peak memory and HM.

Run `python benchmarks/speed.py DATA --forget NAME`. Each arm is a whole command in a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.config import DEFAULT_MODEL
from ovdu.data.pictures import load

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Arm:
    seconds: float
    phases: dict[str, float]
    peak_bytes: int
    hm: float | None


def measure(title: str, command: list[Any], cache: Path) -> Arm:
    started = time.perf_counter()
    environment = {**os.environ, "OVDU_CACHE": str(cache)}
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, env=environment)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The arm '{title}' failed.")
    result = json.loads(output)
    seconds = time.perf_counter() - started + result.get("skipped_seconds", 0)
    phases = {name: result["seconds"][name] for name in ("edit", "scoring")}
    phases["other"] = seconds - sum(phases.values())
    arm = Arm(seconds, phases, usage.ru_maxrss * _RSS_UNIT, result["after"]["hm"])
    print(
        f"{title}: {seconds:.0f} s ({', '.join(f'{name} {taken:.0f}' for name, taken in phases.items())}),",
        f"{arm.peak_bytes / 1e9:.2f} GB, HM {'not measured' if arm.hm is None else round(arm.hm, 1)}",
        flush=True,
    )
    return arm


def matrix_multiply_rate(size: int = 2048, repeats: int = 10) -> float:
    matrix, fastest = torch.rand(size, size), float("inf")
    for _ in range(repeats):
        started = time.perf_counter()
        matrix @ matrix
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * size**3 / fastest


def scoring_operations(settings: dict[str, Any]) -> int:
    """The arithmetic of one forward pass over the test pictures."""
    model, test = ovdu.load_model(settings["model"], device="cpu"), prepare_job(settings).split.test
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model.forward(model.library.preprocess(load(test[0])))
    return len(test) * counter.get_total_flops()


@dataclass(frozen=True)
class Bench:
    settings: dict[str, Any]
    work: Path

    def product(self, title: str, cache: str, **changes: Any) -> Arm:
        flags = [f"--set={key}={value}" for key, value in changes.items()]
        flags += [f"--{key}={value}" for key, value in self.settings.items() if key != "data"]
        command = ["-m", "ovdu", "unlearn", self.settings["data"], *flags, "--out", self.work / title]
        return measure(title, [*command, "--json"], self.work / cache)

    def plain(self, title: str, share: float = 1, **changes: Any) -> Arm:
        command = [Path(__file__).with_name("plain_loop.py"), json.dumps(self.settings | changes)]
        return measure(title, [*command, self.work / title, "--share", share], self.work / "unused")


def against_plain_loops(bench: Bench, paper_share: float) -> None:
    rate = matrix_multiply_rate()
    first = bench.product("ovdu, first run", "cache")
    further = bench.product("ovdu, further run", "cache", lambda_pref=1)
    same = bench.plain("plain loop, same recipe")
    paper = bench.plain("plain loop, paper's recipe", paper_share, preset="paper")
    print(f"First run against the same recipe: {same.seconds / first.seconds:.1f} times faster")
    print(f"First run against the paper's recipe: {paper.seconds / first.seconds:.1f} times faster")
    print(f"Further run against the same recipe: {same.seconds / further.seconds:.1f} times faster")
    operations = scoring_operations(bench.settings)
    print(
        f"Share of the matrix-multiply rate ({rate / 1e9:.0f} GFLOP/s) in scoring:",
        f"ovdu {operations / first.phases['scoring'] / rate:.0%},",
        f"plain loop {2 * operations / same.phases['scoring'] / rate:.0%}",
    )


def scaling(bench: Bench) -> None:
    few, many = (bench.product(f"{size} a cell", f"cache {size}", test_per_cell=size) for size in (3, 30))
    print(f"Time: {many.seconds / few.seconds:.1f} times. Memory: {many.peak_bytes / few.peak_bytes:.2f}.")


def gate(bench: Bench) -> None:
    """Scoring with an empty cache is one forward pass for each test picture, so it gives the unit."""
    phases = bench.product("gate", "cache", method="gate", test_per_cell=3).phases
    split = ovdu.open_run(bench.work / "gate").split
    passes = phases["edit"] / (2 * len(split.train)) / (phases["scoring"] / len(split.test))
    print(f"The edit takes {passes:.2f} forward passes over its pictures and their views.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--forget", required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a SigLIP checkpoint of transformers")
    parser.add_argument("--part", choices=("loops", "scaling", "gate"), default="loops")
    parser.add_argument(
        "--paper-share",
        type=float,
        default=1,
        help="run this share of the plain loop with the paper's recipe, and scale its time up",
    )
    arguments = parser.parse_args()
    settings = {"data": arguments.data, "forget": arguments.forget, "model": arguments.model, "device": "cpu"}
    loops = partial(against_plain_loops, paper_share=arguments.paper_share)
    with tempfile.TemporaryDirectory() as folder:
        {"loops": loops, "scaling": scaling, "gate": gate}[arguments.part](Bench(settings, Path(folder)))


if __name__ == "__main__":
    main()
