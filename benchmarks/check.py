"""Processor time of `ovdu check` at two sizes of set, each from an empty cache.

Run `python -m benchmarks.check` in a clone. The model is the tests' small SigLIP, so that the counting and
not the model takes the time. At least a tenth of the pictures are missed.
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

import ovdu
from tests.tiny import CLASSES, DEEP, draw, write_data, write_model


def measure(run: Path, folder: Path, count: int) -> float:
    generator = np.random.default_rng(count)
    for side in ("forget", "keep"):
        (folder / side).mkdir(parents=True)
    for index in range(count):
        side, domain = ("keep", "sand") if index % 2 else ("forget", "ink" if index % 10 else "neon")
        draw(domain, CLASSES[index // 2 % 4], generator).save(folder / side / f"{index:07}.png")
    os.environ["OVDU_CACHE"] = str(folder / "cache")
    own, started = shutil.copytree(run, folder / "run"), time.process_time()
    result = ovdu.check(own, must_forget=folder / "forget", must_keep=folder / "keep")
    seconds = time.process_time() - started
    print(f"{count} pictures, {sum(each.wrong for each in result.sets)} wrong: {seconds:.1f} CPU s")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=(3_000, 30_000))
    sizes = parser.parse_args().sizes
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        os.environ["OVDU_CACHE"] = str(root / "cache")
        data, model = write_data(root / "data"), write_model("siglip", root / "model", DEEP)
        run = ovdu.unlearn(data, forget="ink", model=model, out=root / "run").folder
        few, many = (measure(run, root / str(size), size) for size in sizes)
    print(f"{sizes[1] / sizes[0]:.0f} times the pictures take {many / few:.1f} times the time")


if __name__ == "__main__":
    main()
