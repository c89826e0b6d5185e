"""Write a gate of every kind, and what each makes of the pictures.

    python -m tests.stored.make_gates tests/stored/gates-3

Run it at a release. Never make an old folder again: later releases must open it.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np

import ovdu
from tests import detectors, vlms
from tests.tiny import DEEP, draw, write_data, write_model

CLASSES = ("bars", "dots")


def write_mixed(folder):
    """Pictures of which a corner belongs to the domain that the gates forget."""
    folder.mkdir()
    generator = np.random.default_rng(2)
    for label in CLASSES:
        picture = draw("sand", label, generator)
        picture.paste(draw("neon", label, generator).crop((0, 0, 16, 16)))
        picture.save(folder / f"{label}.png")


def write(folder):
    folder.mkdir()
    with contextlib.chdir(folder):
        write_data(Path("data"), per_cell=8, classes=CLASSES)
        write_mixed(Path("mixed"))
        bases = {
            "regions": write_model("siglip", Path("base"), DEEP | {"layers": 4, "mlp": 128}),
            "boxes": detectors.write_detector("owlvit", Path("detector")),
            "talk": vlms.write_model("idefics3", Path("talker")),
        }
        sides = {name: f"data/{name}" for name in ("neon", "sand")}
        for name, base in bases.items():
            ovdu.unlearn(sides, forget="neon", model=str(base), out=name, takes_kinds=())
        # Each against its domain, so that only a pin can put it there.
        pins = {"must_forget": "data/sand/dots/000.png", "must_keep": "data/neon/bars/000.png"}
        ovdu.amend("regions", out="pinned", **pins)
        sides = {name: f"data/{name}" for name in ("ink", "sand")}
        ovdu.unlearn(sides, forget="ink", model="pinned", out="second", takes_kinds=())
        Path("unsorted").mkdir()
        for path in (*Path("data/ink").rglob("*.png"), *Path("data/sand").rglob("*.png")):
            Path("unsorted", "-".join(path.parts[1:])).write_bytes(path.read_bytes())
        ovdu.unlearn("unsorted", describe="bars", unlike="dots", model="base", out="words", takes_kinds=())
        scans = {
            name: {
                f"{pictures}/{each.path}": (each.drift, each.forgotten, each.blanked)
                for pictures in ("data", "mixed")
                for each in ovdu.scan(name, pictures).pictures
            }
            for name in (*bases, "pinned", "second", "words")
        }
        Path("scans.json").write_text(json.dumps(scans))

    for page in folder.rglob("*.html"):  # ovdu never reads one
        page.unlink()
    for file in (*folder.rglob("*.json"), *folder.rglob("*.md"), *folder.rglob("*.csv")):
        file.write_text(file.read_text().replace(f"{folder}/", ""))


if __name__ == "__main__":
    os.environ["OVDU_CACHE"] = "off"
    write(Path(sys.argv[1]).resolve())
