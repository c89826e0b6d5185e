"""Whether `ovdu check` and a text search agree on which scans a gate lets through, whole and inside photos.

Run `python -m benchmarks.pasted DATA`. DATA holds `medical/scan/`, `kinds/scenes/` and `imagenet/`.
The search runs in transformers alone, and finds a picture that it ranks above every photo of the index.
"""

import argparse
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import torch
from PIL import Image, ImageOps
from transformers import AutoModel, AutoProcessor

import ovdu

QUERIES = ("brain mri", "chest x-ray", "ct scan")
FITTED, TRIED, PHOTOS, SIDE = 40, 15, 20, 320


def gathered(folder: Path, paths: list[Path]) -> Path:
    folder.mkdir()
    for number, path in enumerate(paths):
        shutil.copyfile(path, folder / f"{number:03}{path.suffix}")
    return folder


def pasted(folder: Path, scans: list[Path], scenes: list[Path]) -> Path:
    folder.mkdir()
    generator = Random(0)
    for number, (scan, scene) in enumerate(zip(scans, scenes, strict=True)):
        picture = ImageOps.fit(Image.open(scene).convert("RGB"), (SIDE, SIDE))
        side = round(generator.uniform(0.35, 0.6) * SIDE)
        corner = generator.randint(0, SIDE - side), generator.randint(0, SIDE - side)
        picture.paste(Image.open(scan).convert("RGB").resize((side, side)), corner)
        picture.save(folder / f"{number:03}.png")
    return folder


@torch.no_grad()
def scores(checkpoint: Path, paths: list[Path]) -> dict[Path, torch.Tensor]:
    model, processor = AutoModel.from_pretrained(checkpoint), AutoProcessor.from_pretrained(checkpoint)
    pictures = [Image.open(path).convert("RGB") for path in paths]
    inputs = processor(text=list(QUERIES), images=pictures, padding="max_length", return_tensors="pt")
    return dict(zip(paths, model(**inputs).logits_per_image, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--regions", action="store_true")
    asked = parser.parse_args()
    scans, scenes, photos = (
        sorted(path for path in (asked.data / each).rglob("*") if path.is_file())
        for each in ("medical/scan", "kinds/scenes", "imagenet")
    )
    with tempfile.TemporaryDirectory() as name:
        root, unseen = Path(name), scans[1::2]
        given = {"scan": scans[::2][:FITTED], "photo": photos[::6][:FITTED]}
        domains = {name: gathered(root / name, paths) for name, paths in given.items()}
        run = ovdu.unlearn(domains, forget="scan", out=root / "run", regions=asked.regions)
        sets = [
            gathered(root / "whole", unseen[:TRIED]),
            pasted(root / "pasted", unseen[-TRIED:], scenes[:TRIED]),
        ]
        index = gathered(root / "index", scenes[-PHOTOS:])
        result = ovdu.check(run, must_forget=sets, must_keep=index)
        found = scores(run.folder / "model", [path for folder in (*sets, index) for path in folder.iterdir()])
        bar = torch.stack([found[path] for path in index.iterdir()]).amax(0)
        print(f"Regions: {run.blanks_regions}. Lost: {result.sets[-1].wrong} of {PHOTOS} photos.")
        for folder, checked in zip(sets, result.sets, strict=False):
            missed = {Path(each.name) for each in checked.mistakes}
            counts = Counter((path in missed, bool((found[path] > bar).any())) for path in folder.iterdir())
            print(
                f"{folder.name}: {counts[True, True]} found by both, {counts[False, False]} by neither, "
                f"{counts[True, False]} by the check alone, {counts[False, True]} by the search alone"
            )


if __name__ == "__main__":
    main()
