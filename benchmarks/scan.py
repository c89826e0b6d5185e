"""Time and peak memory of `ovdu scan --out`, at two sizes of index.

Run `python -m benchmarks.scan` in a clone. The model is the tests' small SigLIP.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ovdu
from tests.tiny import DEEP, write_data, write_model


def measure(run: Path, pictures: list[Path], folder: Path, count: int) -> tuple[float, int]:
    folder.mkdir()
    for index in range(count):
        os.link(pictures[index % len(pictures)], folder / f"{index:07}.png")
    scan = [sys.executable, "-m", "ovdu", "scan", run, folder, "--out", f"{folder}.csv"]
    before = os.times()
    peak = int(subprocess.check_output([sys.executable, "-m", "benchmarks.peak", *scan]).split()[-1])
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"{count} pictures: {seconds:.0f} CPU s, peak {peak / 1e9:.2f} GB")
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=(10_000, 100_000))
    sizes = parser.parse_args().sizes
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        data, model = write_data(root / "data"), write_model("siglip", root / "model", DEEP)
        run = ovdu.unlearn(data, forget="ink", model=model, out=root / "run").folder
        few, many = (measure(run, sorted(data.rglob("*.png")), root / str(size), size) for size in sizes)
    print(f"{many[0] / few[0]:.1f} times the time, {many[1] / few[1]:.2f} the memory")


if __name__ == "__main__":
    main()
