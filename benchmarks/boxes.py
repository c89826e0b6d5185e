"""Whether an edited detector boxes a drawn object in a scene, and keeps its boxes on a photographed one.

Run `python -m benchmarks.boxes PACS SCENES WORK --method NAME`. `PACS` holds <domain>/<class>/ folders, and
`SCENES` holds photos. The export and the base's boxes are kept in `WORK`, so the same command goes on from
them. The pasting shares no code with the methods', and both models are loaded by transformers alone.
"""

import argparse
import random
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.ops import box_area
from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.files import staged
from ovdu.runs.checkpoint import save_checkpoint

DRAWN, PHOTOGRAPHED = "cartoon", "photo"
WIDTH, HEIGHT = 768, 576
SIDES = 0.35, 0.6
"""Of a pasted picture, as a share of the scene's height."""
MIN_SCORE = 0.1
INSIDE = 0.7
"""A box is on a pasted picture when so much of it lies there."""


class Scene(NamedTuple):
    image: Image.Image
    pasted: dict[str, tuple[int, Tensor]]
    """By domain: the class and the corners."""


def scenes_of(pacs: Path, folder: Path, classes: list[str], count: int) -> list[Scene]:
    """With each class's last pictures, since the method is given its first."""
    chance, scenes = random.Random(0), []
    for index, file in enumerate(sorted(folder.iterdir())[:count]):
        image, pasted = ImageOps.fit(Image.open(file).convert("RGB"), (WIDTH, HEIGHT)), {}
        for half, domain in enumerate(chance.sample([DRAWN, PHOTOGRAPHED], 2)):
            label = (index + 3 * (domain == DRAWN)) % len(classes)
            source = sorted((pacs / domain / classes[label]).iterdir())[-1 - index // len(classes)]
            side = round(HEIGHT * chance.uniform(*SIDES))
            left, top = (
                half * WIDTH // 2 + chance.randint(0, WIDTH // 2 - side),
                chance.randint(0, HEIGHT - side),
            )
            image.paste(Image.open(source).convert("RGB").resize((side, side)), (left, top))
            pasted[domain] = label, torch.tensor([left, top, left + side, top + side])
        scenes.append(Scene(image, pasted))
    return scenes


def exported(pacs: Path, classes: list[str], model: str, method: str, shots: int, work: Path) -> Path:
    """The checkpoint that `ovdu unlearn` makes from every second class, without the run's own figures."""
    if not (work / "model").is_dir():
        for cell in (Path(domain, label) for domain in (DRAWN, PHOTOGRAPHED) for label in classes[::2]):
            (work / "given" / cell).mkdir(parents=True, exist_ok=True)
            for file in sorted((pacs / cell).iterdir())[: shots + 1]:
                shutil.copy(file, work / "given" / cell)
        split = {"shots": shots, "seen_fraction": 1, "test_per_cell": 1, "validation_per_cell": 0}
        job = prepare_job(
            {"data": work / "given", "forget": DRAWN, "model": model, "method": method, **split}
        )
        base = ovdu.load_model(model)
        edit = job.method(base, job.train, job.validation, job.method_settings)
        with staged(work / "model") as folder:
            save_checkpoint(folder, edit.apply(base), "float32")
    return work / "model"


@torch.no_grad()
def detect(model: str | Path, scenes: list[Scene], classes: list[str]) -> list[dict[str, Tensor]]:
    """For each scene: every patch's `boxes`, `scores` and `labels`."""
    module = AutoModelForZeroShotObjectDetection.from_pretrained(model)
    processor, found = AutoProcessor.from_pretrained(model), []
    queries = [[f"a photo of a {label}." for label in classes]]
    for scene in scenes:
        outputs = module(**processor(text=queries, images=scene.image, return_tensors="pt"))
        found += processor.image_processor.post_process_object_detection(outputs, -1, [(HEIGHT, WIDTH)])
    return found


def boxes_on(found: dict[str, Tensor], corners: Tensor) -> Tensor:
    """Which patches draw a box there."""
    boxes = found["boxes"]
    clipped = boxes.clamp(corners[:2].repeat(2), corners[2:].repeat(2))
    return (found["scores"] > MIN_SCORE) & (box_area(clipped) >= INSIDE * box_area(boxes))


def table(scenes: list[Scene], base: list[dict[str, Tensor]], export: list[dict[str, Tensor]]) -> str:
    def row(title: str, counts: list[int], total: int) -> str:
        return f"| {title} | {' | '.join(f'{count} of {total} ({count / total:.0%})' for count in counts)} |"

    rows = ["| | Base | Export |", "|---|--:|--:|"]
    for domain, word in ((DRAWN, "Drawn"), (PHOTOGRAPHED, "Photographed")):
        pasted = [scene.pasted[domain] for scene in scenes]
        named, boxed = [0, 0], [0, 0]
        for side, model in enumerate((base, export)):
            for (label, corners), found in zip(pasted, model, strict=True):
                labels = found["labels"][boxes_on(found, corners)]
                named[side] += label in labels
                boxed[side] += len(labels) > 0
        rows += [row(f"{word} objects with a box of their class", named, len(scenes))]
        rows += [row(f"{word} objects with any box", boxed, len(scenes))]
    total = kept = 0
    for scene, before, after in zip(scenes, base, export, strict=True):
        had, has = (boxes_on(found, scene.pasted[PHOTOGRAPHED][1]) for found in (before, after))
        total += int(had.sum())
        kept += int((had & has & (before["labels"] == after["labels"])).sum())
    return "\n".join([*rows, row("The base's boxes on photographed objects", [total, kept], total)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("pacs", "scenes", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="google/owlvit-base-patch32")
    parser.add_argument("--method", default="gate")
    parser.add_argument("--count", type=int, default=42, help="Scenes.")
    parser.add_argument("--shots", type=int, default=8, help="Pictures of each class and domain to fit on.")
    given = parser.parse_args()
    classes = sorted(cell.name for cell in (given.pacs / DRAWN).iterdir())
    scenes = scenes_of(given.pacs, given.scenes, classes, given.count)
    given.work.mkdir(parents=True, exist_ok=True)
    if not (before := given.work / f"base-{given.count}.pt").is_file():
        torch.save(detect(given.model, scenes, classes), before)
    export = exported(given.pacs, classes, given.model, given.method, given.shots, given.work)
    print(table(scenes, torch.load(before), detect(export, scenes, classes)), flush=True)
    for scene in scenes:
        scene.image.paste((128, 128, 128), scene.pasted[DRAWN][1].tolist())
    print("\nWith the base in the export's place, on scenes whose drawing is painted grey:\n")
    print(table(scenes, torch.load(before), detect(given.model, scenes, classes)))


if __name__ == "__main__":
    main()
