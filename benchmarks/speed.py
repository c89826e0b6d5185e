"""ovdu beside plain PyTorch on the processor. Each part prints ratios within its own run.

Run `python benchmarks/speed.py DATA --forget NAME --part PART`.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoProcessor

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.config import DEFAULT_MODEL
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.evaluation.embedding import batched, embed


@dataclass(frozen=True)
class Arm:
    seconds: float
    phases: dict[str, float]
    peak_bytes: int
    hm: float | None


def measure(title: str, command: list[Any], cache: Path) -> Arm:
    started = time.perf_counter()
    environment = {**os.environ, "OVDU_CACHE": str(cache)}
    watched = [sys.executable, Path(__file__).with_name("peak.py"), sys.executable, *command]
    *output, peak = subprocess.check_output(list(map(str, watched)), env=environment).splitlines()
    result = json.loads(b"".join(output))
    seconds = time.perf_counter() - started
    phases = {name: result["seconds"][name] for name in ("edit", "scoring")}
    phases["other"] = seconds - sum(phases.values())
    arm = Arm(seconds, phases, int(peak), (result["after"] or {}).get("hm"))
    print(
        f"{title}: {seconds:.0f} s ({', '.join(f'{name} {taken:.0f}' for name, taken in phases.items())}),",
        f"{arm.peak_bytes / 1e9:.2f} GB, HM {'not measured' if arm.hm is None else round(arm.hm, 1)}",
        flush=True,
    )
    return arm


@dataclass(frozen=True)
class Bench:
    settings: dict[str, Any]
    work: Path

    def product(self, title: str, cache: str, **changes: Any) -> Arm:
        flags = [f"--set={key}={value}" for key, value in (self.settings | changes).items() if key != "data"]
        command = ["-m", "ovdu", "unlearn", self.settings["data"], *flags, "--out", self.work / title]
        return measure(title, [*command, "--json"], self.work / cache)

    def plain(self, title: str, **changes: Any) -> Arm:
        command = [Path(__file__).with_name("plain_loop.py"), json.dumps(self.settings | changes)]
        return measure(title, [*command, self.work / title], self.work / "unused")

    @cached_property
    def samples(self) -> tuple[Sample, ...]:
        return prepare_job(self.settings | {"test_per_cell": 1}).split.test

    @cached_property
    def native(self) -> tuple[Any, Any]:
        return AutoModel.from_pretrained(self.settings["model"]), AutoProcessor.from_pretrained(
            self.settings["model"]
        )

    @torch.no_grad()
    def plain_pass(self) -> float:
        """Seconds a picture, in a plain transformers loop."""
        (model, processor), samples, started = self.native, self.samples, time.perf_counter()
        for batch in batched(samples, 16):
            model.get_image_features(**processor.image_processor(list(map(load, batch)), return_tensors="pt"))
        return (time.perf_counter() - started) / len(samples)

    def our_pass(self, model: Any) -> float:
        os.environ["OVDU_CACHE"], samples, started = "off", self.samples, time.perf_counter()
        embed(model, samples)
        return (time.perf_counter() - started) / len(samples)


def scoring(bench: Bench) -> None:
    model = ovdu.load_model(bench.settings["model"], device="cpu")
    plain, ours = map(min, zip(*((bench.plain_pass(), bench.our_pass(model)) for _ in range(2)), strict=True))
    print(f"Scoring takes {ours / plain:.2f} times the plain loop's {plain:.3f} s a picture.")


def busy(bench: Bench) -> None:
    model, default = ovdu.load_model(bench.settings["model"], device="cpu"), torch.get_num_threads()
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(4)]
    try:
        many = bench.our_pass(model)
        torch.set_num_threads(1)
        print(f"On a busy machine, {default} threads take {many / bench.our_pass(model):.2f} times one's.")
    finally:
        for process in others:
            process.kill()


def runs(bench: Bench) -> None:
    before = bench.plain_pass()
    arms = bench.product("first run", "cache"), bench.product("further run", "cache", lambda_pref=1)
    split = ovdu.open_run(bench.work / "first run").split
    count = len(split.train) + len(split.test)
    whole = count * (before + bench.plain_pass()) / 2
    print(f"A plain forward pass over {count} pictures, scaled up from {len(bench.samples)}: {whole:.0f} s.")
    print(f"First run: {arms[0].seconds / whole:.2f} of that. Further run: {arms[1].seconds / whole:.3f}.")


def gate(bench: Bench) -> None:
    """A first gate on 600 pictures without classes."""
    data, forget = Path(bench.settings["data"]), bench.settings["forget"]
    gone = sorted(data.glob(f"{forget}/*/*"))[:300]
    others = random.Random(0).sample(sorted(set(data.glob("*/*/*")) - set(gone)), 600 - len(gone))
    for side, paths in ((forget, gone), ("others", others)):
        (folder := bench.work / "flat" / side).mkdir(parents=True)
        for number, path in enumerate(paths):
            shutil.copy(path, folder / f"{number}{path.suffix}")
    flat = Bench(bench.settings | {"data": folder.parent, "method": "gate"}, bench.work)
    before, arm = bench.plain_pass(), flat.product("first gate", "cache", max_per_domain=600)
    whole = 600 * (before + bench.plain_pass()) / 2
    print(
        f"A plain forward pass over 600 pictures: {whole:.0f} s. The gate: {arm.seconds / whole:.2f} of that."
    )
    print(ovdu.open_run(bench.work / "first gate").drift)


def paper(bench: Bench) -> None:
    """On a small split and for two epochs, since the whole takes an hour. The plain loop has no crops."""
    small = {"preset": "paper", "shots": 1, "test_per_cell": 1, "epochs": 2, "augment": False}
    ours, plain = bench.product("ovdu", "cache", **small), bench.plain("plain loop", **small)
    print(f"Time: {ours.seconds / plain.seconds:.2f}. Memory: {ours.peak_bytes / plain.peak_bytes:.2f}.")


def main() -> None:
    parts = {part.__name__: part for part in (scoring, busy, runs, gate, paper)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--forget", required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a SigLIP checkpoint of transformers")
    parser.add_argument("--part", choices=parts, nargs="+", default=["scoring", "runs"])
    arguments = parser.parse_args()
    settings = {"data": arguments.data, "forget": arguments.forget, "model": arguments.model, "device": "cpu"}
    settings["method"] = "tms"
    for part in arguments.part:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Bench(settings, Path(folder)))


if __name__ == "__main__":
    main()
