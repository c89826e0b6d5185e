"""What `distil` forgets and keeps on a contrastive model, measured through the export's library alone.

Run `python -m benchmarks.distil DATA WORK STAGE --model NAME`, with DATA as in `picture_sets.py`. The run
trains on 24 cartoons and 24 photos of each of four PACS classes. The stages, in their order:

- `run` unlearns, and gives the time as plain forward passes, and the peak memory. Start it on an empty cache.
- `ablation` changes one part of the recipe at a time, and scores validation pictures of the four classes.
- `test` scores the export on other pictures, of all seven classes and of other data sets.
"""

import argparse
import resource
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

import ovdu
from benchmarks.picture_sets import files
from benchmarks.serving import Checkpoint
from ovdu.commands.job import prepare_job
from ovdu.data.pictures import as_sample, load
from ovdu.data.source import Source, read_catalogue
from ovdu.evaluation.embedding import batched, embed_with_each
from ovdu.evaluation.predictions import text_features
from ovdu.methods.distil import method, training
from ovdu.methods.distil.method import distil
from ovdu.models.forms import FORMS

CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
SEEN = CLASSES[::2]
TEMPLATE = "a photo of a {}."

Labelled = list[tuple[Image.Image, int]]


def pacs(data: Path, domain: str, classes: tuple[str, ...], part: slice) -> Labelled:
    cells = (files(data / "pacs" / domain / name)[part] for name in classes)
    return [(Image.open(path).convert("RGB"), label) for label, cell in enumerate(cells) for path in cell]


def in_scenes(pictures: Labelled, scenes: list[Path]) -> Labelled:
    """Each picture at 35 to 60% of a scene's side. This shares no code with the method's own pasting."""
    rng, made = Random(0), []
    for (picture, label), path in zip(pictures, scenes, strict=False):
        scene, side = ImageOps.fit(Image.open(path).convert("RGB"), (320, 320)), rng.randint(112, 192)
        scene.paste(picture.resize((side, side)), (rng.randint(0, 320 - side), rng.randint(0, 320 - side)))
        made.append((scene, label))
    return made


def request(data: Path, work: Path, model: str) -> dict[str, Any]:
    """The arguments of `unlearn`. Of each cell's first 30 pictures, the run holds out 6."""
    for cell in (Path(domain, name) for domain in ("cartoon", "photo") for name in SEEN):
        (work / "given" / cell).mkdir(parents=True, exist_ok=True)
        for path in files(data / "pacs" / cell)[:30]:
            shutil.copy(path, work / "given" / cell)
    split = {"shots": 24, "seen_fraction": 1, "test_per_cell": 6, "validation_per_cell": 0}
    return {"data": work / "given", "forget": "cartoon", "model": model, "method": "distil", **split}


def run(data: Path, work: Path, model: str) -> Iterator[str]:
    started = time.process_time()
    result = ovdu.unlearn(**request(data, work, model), out=work / "run")
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield result.answer.text
    base, export = Checkpoint(model, work), Checkpoint(str(work / "run" / "model"), work)
    pixels = torch.stack([base.preprocess(picture) for picture, _ in pacs(data, "photo", SEEN, slice(2))])
    timings = [[_seconds(each.embed, pixels) for each in (base, export)] for _ in range(3)]
    plain, edited = map(min, zip(*timings, strict=True))
    yield f"{seconds:.0f} s, or {seconds / (plain / len(pixels) * 600):.1f} plain passes over 600 pictures"
    yield f"Peak memory {peak / 2**20:.1f} GB. Forward pass: {edited / plain:.2f} of the base's"


def _seconds(call: Callable[[Tensor], Tensor], pixels: Tensor) -> float:
    started = time.process_time()
    call(pixels)
    return time.process_time() - started


def ablation(data: Path, work: Path, model: str) -> Iterator[str]:
    job, base = prepare_job(request(data, work, model)), ovdu.load_model(model)
    cartoons = [(load(each), SEEN.index(each.label)) for each in job.split.test if each.domain == "cartoon"]
    cells = [files(cell) for cell in sorted((data / "photoart" / "photo").iterdir())[:25]]
    sets = {
        "cartoons": cartoons,
        "pasted": in_scenes(2 * cartoons, [path for cell in cells for path in cell[1:3]]),
        "paintings": pacs(data, "art_painting", SEEN, slice(20)),
        "sketches": pacs(data, "sketch", SEEN, slice(20)),
    }
    # With more labels than classes, a faint remainder of a picture shows in the answers sooner.
    text = text_features(base, [*SEEN, "cat", "car", "tree"], [TEMPLATE])

    def row(title: str, change: Any = None, **settings: Any) -> str:
        # Progress is cached by the settings alone, so a changed constant must not find it.
        with change or nullcontext(), patch.object(training, "_STEPS_BETWEEN_SAVES", 10**9):
            chosen = job.method_settings.replace(**settings)
            with patch.object(type(chosen), "version", -1):
                edited = distil(base, job.train, job.validation, chosen).apply(base)
        cells = []
        for name, pictures in sets.items():
            before, after = embed_with_each([base, edited], [as_sample(each) for each, _ in pictures])
            right, cosines = (after @ text.T).argmax(1) == _labels(pictures), (before * after).sum(1)
            named = int(right.sum())
            cells += [str(named) if name in ("cartoons", "pasted") else f"{named} / {(cosines < 0.9).sum()}"]
        return f"| {title} | {' | '.join(cells)} |"

    yield f"| | {' | '.join(f'{len(pictures)} {name}' for name, pictures in sets.items())} |"
    yield row("The default")
    yield row("`blocks=2`", blocks=2)
    yield row("`blocks=2`, `margin=0.7`", blocks=2, margin=0.7)
    yield row("No gain", patch.object(method, "_gain", lambda *_: 1))
    yield row("No firing term", patch.dict(training.TERM_WEIGHTS, firing=0))
    yield row("No token term", patch.dict(training.TERM_WEIGHTS, tokens=0))
    yield row("No embedding term", patch.dict(training.TERM_WEIGHTS, embedding=0))
    yield row("`noise=0`", noise=0)


def _labels(pictures: Labelled) -> Tensor:
    return torch.tensor([label for _, label in pictures])


def test(data: Path, work: Path, model: str) -> Iterator[str]:
    base, export = Checkpoint(model, work), Checkpoint(str(work / "run" / "model"), work)
    ours, theirs = export.state_dict(), base.state_dict()
    assert {name: each.shape for name, each in ours.items()} == {n: e.shape for n, e in theirs.items()}
    same = [
        all(map(torch.equal, *(b.parameters() for b in both)))
        for both in zip(base.blocks, export.blocks, strict=True)
    ]

    def through_base(name: str, pictures: Labelled, depths: range) -> tuple[Tensor, dict[int, Tensor]]:
        """The base's embeddings, and the tokens that enter some of its blocks. WORK keeps them."""
        if not (file := work / f"{name}.pt").is_file():
            tokens: dict[int, list[Tensor]] = {depth: [] for depth in depths}
            hooks = [
                base.blocks[depth].register_forward_pre_hook(lambda _, given, own=own: own.append(given[0]))
                for depth, own in tokens.items()
            ]
            pixels = (
                torch.stack([base.preprocess(each) for each, _ in some]) for some in batched(pictures, 8)
            )
            embeddings = torch.cat([base.embed(each) for each in pixels])
            for hook in hooks:
                hook.remove()
            torch.save((embeddings, {depth: torch.cat(own) for depth, own in tokens.items()}), file)
        return torch.load(file)

    def from_depth(depth: int, tokens: Tensor) -> Tensor:
        return torch.cat([export.from_depth(depth, some) for some in tokens.split(8)])

    def prompts(names: list[str]) -> Tensor:
        texts = batched((TEMPLATE.format(name.lower()) for name in names), 50)
        return F.normalize(torch.cat([base.read(some) for some in texts]), dim=-1)

    def named(embeddings: Tensor, pictures: Labelled, text: Tensor) -> str:
        return f"{100 * ((embeddings @ text.T).argmax(1) == _labels(pictures)).float().mean():.1f}"

    def opened(paths: list[Path]) -> Labelled:
        return [(Image.open(path).convert("RGB"), -1) for path in paths]

    imagenet = read_catalogue(Source.of(data / "imagenet"))
    photos = files(data / "imagenet")[::2]
    cartoons, text = pacs(data, "cartoon", CLASSES, slice(30, 40)), prompts(list(CLASSES))
    sets = {
        "cartoons": cartoons,
        "pasted": in_scenes(cartoons, files(data / "kinds" / "scenes")[-70:]),
        "photos": pacs(data, "photo", CLASSES, slice(30, 40)),
        "sketches": pacs(data, "sketch", CLASSES, slice(25, 40)),
        "paintings": pacs(data, "art_painting", CLASSES, slice(25, 40)),
        "imagenet": [(opened([path])[0][0], imagenet.classes.index(path.parent.name)) for path in photos],
        **{f"kinds-{kind.name}": opened(files(kind)[:40]) for kind in sorted((data / "kinds").glob("*/"))},
    }
    first, scale = min(same.index(False), 2 * len(same) // 3), base.model.logit_scale.exp()
    yield "| Pictures | Named by the base | By the export | Median cosine | Under 0.9 | A label over 90% |"
    for name, pictures in sets.items():
        # The export starts from the base's tokens, at a depth up to which their weights are the same.
        before, tokens = through_base(name, pictures, range(first, first + 1))
        before, after = (F.normalize(each, dim=-1) for each in (before, from_depth(first, tokens[first])))
        if name == "imagenet" and not (work / "names.pt").is_file():
            torch.save(prompts([imagenet.class_names[each] for each in imagenet.classes]), work / "names.pt")
        own = torch.load(work / "names.pt") if name == "imagenet" else text
        cosines, sure = (before * after).sum(1), (scale * after @ own.T).softmax(1).amax(1) > 0.9
        yield (
            f"| {len(pictures)} {name} | {named(before, pictures, own)} | {named(after, pictures, own)} | "
            f"{cosines.median():.4f} | {int((cosines < 0.9).sum())} | {int(sure.sum())} |"
        )

    _, tokens = through_base("every-depth", cartoons[::2], range(first + 1))
    for skipped, block in enumerate(export.blocks):
        if skipped < first:
            after = from_depth(skipped + 1, tokens[skipped])
        else:
            with patch.object(block, "forward", lambda stream, *_, **__: stream):
                after = from_depth(first, tokens[first])
        yield f"Without block {skipped}: {named(after, cartoons[::2], text)}% of cartoons are named"
    for matrix in (each for each in export.blocks.parameters() if each.ndim == 2):
        matrix.copy_(FORMS["nf4"].matrices(matrix))
    for name in ("cartoons", "photos"):
        pixels = torch.stack([export.preprocess(picture) for picture, _ in sets[name]])
        after = torch.cat([export.embed(some) for some in pixels.split(8)])
        yield f"In NF4: {named(after, sets[name], text)}% of {name} are named"


def main() -> None:
    stages = {"run": run, "ablation": ablation, "test": test}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("--model", default="open_clip:ViT-B-16/openai")
    asked = parser.parse_args()
    for line in stages[asked.stage](asked.data, asked.work, asked.model):
        print(line, flush=True)


if __name__ == "__main__":
    main()
