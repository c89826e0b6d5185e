"""Whether an export forgets a picture that is pasted into a scene, and keeps the scene.

    python -m benchmarks.regions RUN BASE DATA --forget cartoon --control photo

DATA holds `pacs/<domain>/<class>/`, `kinds/scenes/` and `imagenet/<wnid>/`. Both models are loaded by their
library alone. The inserts are the run's test pictures, and the pasting shares no code with the gate's fit.
"""

import argparse
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import ovdu
from benchmarks.serving import Checkpoint
from ovdu.config import DEFAULT_TEMPLATE
from ovdu.data.source import Source, read_catalogue
from ovdu.evaluation.audit.probing import probe


def pasted(inserts: Sequence[Path], scenes: Sequence[Path], sides: tuple[float, float]) -> list[Image.Image]:
    chance, made = random.Random(0), []
    for insert, scene in zip(inserts, scenes, strict=False):
        picture, side = Image.open(scene).convert("RGB").resize((320, 320)), int(320 * chance.uniform(*sides))
        corner = chance.randint(0, 320 - side), chance.randint(0, 320 - side)
        picture.paste(Image.open(insert).convert("RGB").resize((side, side)), corner)
        made.append(picture)
    return made


def embedded(model: Checkpoint, pictures: Sequence[Image.Image]) -> Tensor:
    batches = torch.stack([model.preprocess(picture) for picture in pictures]).split(8)
    return F.normalize(torch.cat([model.embed(batch) for batch in batches]))


def prompts(model: Checkpoint, names: Sequence[str]) -> Tensor:
    return F.normalize(model.read([DEFAULT_TEMPLATE.format(name) for name in names]))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("base")
    parser.add_argument("data", type=Path)
    parser.add_argument("--forget", required=True)
    parser.add_argument("--control", required=True, help="a retained domain")
    parser.add_argument("--few", type=int, default=28, help="pictures for each row but the first")
    asked = parser.parse_args()
    run, scratch = ovdu.open_run(asked.run), Path(tempfile.gettempdir())
    models = Checkpoint(asked.base, scratch), Checkpoint(str(run.folder / "model"), scratch)
    classes, scenes = run.split.classes, sorted((asked.data / "kinds" / "scenes").iterdir())
    text = prompts(models[0], [run.split.class_names[each] for each in classes])

    def of(domain: str) -> tuple[list[Path], Tensor]:
        """With the classes in turn, so that any first few are even."""
        cells = [
            [each for each in run.split.test if (each.domain, each.label) == (domain, c)] for c in classes
        ]
        own = [each for turn in zip(*cells, strict=False) for each in turn]
        return [Path(run.data.location, each.name) for each in own], torch.arange(len(own)) % len(classes)

    def row(
        title: str, pictures: Sequence[Image.Image], truth: Tensor, names: Tensor, *, probed: bool = False
    ) -> None:
        embeddings = [embedded(model, pictures) for model in models]
        named = [
            100 * ((each @ names.T).argmax(1) == truth[: len(each)]).float().mean() for each in embeddings
        ]
        print(f"| {title} | {len(pictures)} | {named[0]:.0f} | {named[1]:.0f} |", flush=True)
        if probed:
            best = [
                100 * max(hits.float().mean() for hits in probe(each, truth).values()) for each in embeddings
            ]
            print(f"| The best probe on those embeddings | {len(pictures)} | {best[0]:.0f} | {best[1]:.0f} |")

    (inserts, labels), (controls, control_labels), usual = of(asked.forget), of(asked.control), (0.35, 0.6)
    print("| Percent | Pictures | Base | Export |\n|---|--:|--:|--:|")
    row(f"The pasted {asked.forget} is named", pasted(inserts, scenes, usual), labels, text, probed=True)
    row(
        f"A pasted {asked.control} is named",
        pasted(controls[: asked.few], scenes, usual),
        control_labels,
        text,
    )
    for side in (0.25, 0.15):
        small = pasted(inserts[: asked.few], scenes, (side, side))
        row(f"The {asked.forget} is named at {side:.0%} of the side", small, labels, text)
    imagenet = read_catalogue(Source.of(asked.data / "imagenet"), class_folders=True)
    hosts = imagenet.pictures[2::5][: asked.few]
    names = prompts(models[0], [imagenet.class_names[each.label] for each in hosts])
    around = pasted(inserts, [each.file for each in hosts], usual)
    row("The ImageNet scene around it is named", around, torch.arange(len(hosts)), names)


if __name__ == "__main__":
    main()
