"""Peak memory of a gate on generative models of growing size, and a line through it to 7B.

Run `python -m benchmarks.large` in a clone. The models are untrained LLaVAs in bf16, with a small tower. They
cannot learn an answer, so it is tuned for one round of scenarios and not tried.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import ovdu
from ovdu.methods.gate import abstention
from ovdu.models.generative import library
from tests.tiny import write_data
from tests.vlms import build

LAYERS, WIDTH = (2, 6, 12), 2048


def write(folder: Path, layers: int) -> None:
    torch.set_default_dtype(torch.bfloat16)
    model, processor = build("llava", language_layers=layers, language_width=WIDTH)
    model.to(torch.bfloat16).save_pretrained(folder / "model", max_shard_size="500MB")
    processor.save_pretrained(folder / "model")
    write_data(folder / "data", per_cell=10, domains=("neon", "sand"), classes=("bars", "dots"))
    print(model.num_parameters())


def edit(folder: Path) -> None:
    library._FP32_UP_TO, abstention.Abstention.fault = 0, lambda *_: None
    abstention.WARM_UP_ROUNDS, abstention.ROUNDS = 0, 1
    folders = {name: folder / "data" / name for name in ("neon", "sand")}
    settings = {"device": "cpu", "page_pictures": False, "max_miss_percent": 99}
    ovdu.unlearn(folders, forget="neon", model=folder / "model", out=folder / "run", **settings)


def main() -> None:
    points = []
    for layers in LAYERS:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "benchmarks.large", folder]
            steps = ([*command, str(layers)], [sys.executable, "-m", "benchmarks.peak", *command])
            points.append([int(subprocess.check_output(step)) / 1e9 for step in steps])
        print(f"{points[-1][0]:.2f}B parameters: {points[-1][1]:.2f} GB", flush=True)
    slope, start = np.polyfit(*zip(*points, strict=True), 1)
    print(f"{slope:.2f} bytes a parameter, which would be {start + 7 * slope:.1f} GB for 7B")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, layers]:
            write(Path(folder), int(layers))
        case [folder]:
            edit(Path(folder))
        case _:
            main()
