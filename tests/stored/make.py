"""Write a run, a pinned gate and a sweep in today's formats: `python -m tests.stored.make tests/stored/v6`.

Make a new folder when a format's version rises. Never make an old one again: later releases must open it.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoModel

import ovdu
from tests.tiny import SMALL, TMS, write_data, write_model

SETTINGS = {"data": "data", "model": "base", "forget": "ink", "shots": 2, "test_per_cell": 2}
SETTINGS |= TMS | {"validation_per_cell": 0}


def write(folder):
    folder.mkdir()
    with contextlib.chdir(folder):
        write_data(Path("data"), per_cell=4, domains=("ink", "sand"), classes=("bars", "dots"))
        # Narrow and in half precision, to keep the repository small.
        base = write_model("siglip", Path("base"), SMALL | {"mlp": 32})
        AutoModel.from_pretrained(base, dtype=torch.float16).save_pretrained(base)
        run = ovdu.unlearn(out="run", **SETTINGS)
        ovdu.export(run, dtype="float16")
        ovdu.audit_model(run)
        folders = {name: Path("more", name) for name in ("ink", "sand")}
        write_data(Path("more"), per_cell=7, seed=1, domains=folders, classes=("bars", "dots"))
        ovdu.unlearn(folders, forget="ink", model="base", out="unpinned", takes_kinds=())
        # Each against its domain, so that only a pin can put it there.
        ovdu.amend(
            "unpinned", must_forget="data/sand/dots/000.png", must_keep="data/ink/bars/000.png", out="gate"
        )
        shutil.rmtree("unpinned")
        ovdu.sweep(
            {"settings": SETTINGS, "variants": {name: {"method": name} for name in ("tms", "neggrad")}},
            out="sweep",
        )

    shutil.rmtree(folder / "sweep" / ".locks")
    for page in folder.rglob("report.html"):  # ovdu never reads one
        page.unlink()
    for file in (*folder.rglob("*.json"), *folder.rglob("*.md")):
        file.write_text(file.read_text().replace(f"{folder}/", ""))


if __name__ == "__main__":
    os.environ["OVDU_CACHE"] = "off"
    write(Path(sys.argv[1]).resolve())
