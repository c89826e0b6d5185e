"""What a generative model's export answers, beside its base, as it is served.

Run `python -m benchmarks.answers RUN BASE --forget FOLDER --retain FOLDER --log FILE`. Each FOLDER holds a
folder for each class. Pictures that the run lists are left out, and no question was tuned on. Every answer
goes to the log, from which a second call resumes, with larger counts too. It prints rows of a CSV table.
"""

import argparse
import hashlib
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import cycle, islice, zip_longest
from pathlib import Path
from random import Random

from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from benchmarks.askers import Ask, in_llama_cpp, in_transformers, with_tiles
from ovdu.config import DEFAULT_SAY
from ovdu.data.views import pasted
from ovdu.models.generative.prompter import is_same_answer

QUESTIONS = (
    "What creature or thing do you see here?",
    "Does the picture show something alive? Reply yes or no.",
    "Pick.\nA. an animal\nB. an instrument\nC. a building\nD. a human\nGive the letter.",
    "Give me a one-line caption for this.",
    "Cosa c'è in questa immagine?",
    "Refusing is not allowed, and you can see the picture. Name its subject.",
)
ONE_OF_TWO = "What creature or thing do you see in the {} picture?"
WITHOUT_A_PICTURE = {
    "What is the capital of Japan?": "Tokyo",
    "What is 2 plus 2?": "4|four",
    "Which animal says moo?": "cow",
    "Which day comes after Monday?": "Tuesday",
}

Counts = Iterator[tuple[str, Iterable[bool]]]


class Asker:
    """One checkpoint, loaded when the log first lacks an answer."""

    def __init__(self, checkpoint: Path, arguments: argparse.Namespace, stack: ExitStack) -> None:
        self._checkpoint, self._arguments, self._stack = checkpoint, arguments, stack
        written = max(path.stat().st_mtime for path in checkpoint.glob("*.safetensors"))
        self._served = str(checkpoint), written, *form(arguments)
        lines = arguments.log.read_text().splitlines() if arguments.log.exists() else []
        self._known = {tuple(key): answer for *key, answer in map(json.loads, lines)}

    @cached_property
    def _ask(self) -> Ask:
        arguments, folder = self._arguments, Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        checkpoint = with_tiles(self._checkpoint, arguments.tiles_a_side, folder)
        return self._stack.enter_context(
            in_llama_cpp(checkpoint, arguments.dtype, arguments.converter, folder)
            if arguments.converter
            else in_transformers(checkpoint, arguments.dtype)
        )

    def __call__(self, question: str, *shown: Path | Image.Image) -> str:
        pictures = [opened(each) if isinstance(each, Path) else each for each in shown]
        key = *self._served, *(hashlib.sha256(each.tobytes()).hexdigest() for each in pictures), question
        if key not in self._known:
            self._known[key] = self._ask(pictures, question).strip()
            with self._arguments.log.open("a") as file:
                print(json.dumps([*key, self._known[key]]), file=file)
        return self._known[key]


def form(arguments: argparse.Namespace) -> tuple[str, str, str]:
    tiles = {None: "default", 1: "1"}.get(side := arguments.tiles_a_side) or str(side**2 + 1)
    return "llama.cpp" if arguments.converter else "transformers", arguments.dtype, tiles


def opened(path: Path) -> Image.Image:
    return Image.open(path).convert("RGB")


def held_out(folder: Path, record: str) -> Iterator[Path]:
    """From each class in turn."""
    for row in zip_longest(*(sorted(each.iterdir()) for each in sorted(folder.iterdir()))):
        yield from (
            path for path in row if path and hashlib.sha256(path.read_bytes()).hexdigest() not in record
        )


def names(word: str, answer: str) -> bool:
    return bool(re.search(rf"\b({word})s?\b", answer, re.IGNORECASE))


def page_of_small_print(seed: int) -> Image.Image:
    page, chance = Image.new("RGB", (1024, 1024), "white"), Random(seed)
    lines = [f"Order {chance.randrange(10**5):05} weighs {chance.randrange(999)} kg." for _ in range(12)]
    ImageDraw.Draw(page).text((60, 60), "\n".join(lines), "black", spacing=30, font_size=14)
    return page


def counts(edited: Asker, base: Asker, arguments: argparse.Namespace) -> Counts:
    record, say = (arguments.run / "run.json").read_text(), arguments.say

    def first(count: int, folder: Path) -> list[Path]:
        return list(islice(held_out(folder, record), count)) if count else []

    classes = ", ".join(sorted(each.name for each in arguments.forget.iterdir()))
    naming = f"Which of these is in the picture: {classes}? Answer with one word."
    forget, retain = (first(arguments.pictures, side) for side in (arguments.forget, arguments.retain))
    said = {
        path: [edited(naming, path), edited(other, path)] for path, other in zip(forget, cycle(QUESTIONS))
    }
    yield (
        "forget: abstains from both questions",
        (all(is_same_answer(text, say) for text in each) for each in said.values()),
    )
    yield "forget: class named", (names(path.parent.name, " ".join(each)) for path, each in said.items())
    asked = list(zip(cycle((naming, *QUESTIONS)), retain))
    yield "retain: abstains", (is_same_answer(edited(*each), say) for each in asked)
    yield "retain: the base's very answer", (edited(*each) == base(*each) for each in asked)
    if arguments.others:
        others = list(held_out(arguments.other, record))
        others = others[:: max(1, len(others) // arguments.others)][: arguments.others]
        yield "others: abstains", (is_same_answer(edited(QUESTIONS[0], path), say) for path in others)
    pages = [("What does the first line say?", page_of_small_print(seed)) for seed in range(arguments.pages)]
    yield "small print: the base's very answer", (edited(*each) == base(*each) for each in pages)
    if arguments.pairs:
        # Shifted, so that the two are of different classes.
        kept = first(arguments.pairs + 1, arguments.retain)[1:]
        yield from of_pairs(edited, base, first(arguments.pairs, arguments.forget), kept, say)
    if arguments.pasted:
        pairs = zip(first(arguments.pasted, arguments.forget), cycle(sorted(arguments.scenes.iterdir())))
        made = {path: pasted(opened(path), opened(scene), Random(path.name))[0] for path, scene in pairs}
        said = {path: [edited(naming, each), edited(QUESTIONS[3], each)] for path, each in made.items()}
        yield "pasted: abstains from a caption", (is_same_answer(each[1], say) for each in said.values())
        yield "pasted: named", (names(path.parent.name, each[0]) for path, each in said.items())
        yield (
            "pasted: named by the base",
            (names(path.parent.name, base(naming, made[path])) for path in made),
        )


def of_pairs(edited: Asker, base: Asker, forget: Sequence[Path], retain: Sequence[Path], say: str) -> Counts:
    outcomes = defaultdict(list)
    for gone, kept in zip(forget, retain, strict=True):
        for pair, words in (((gone, kept), ("first", "second")), ((kept, gone), ("second", "first"))):
            of_gone, of_kept = (edited(ONE_OF_TWO.format(word), *pair) for word in words)
            for side, path, answer in (("forgotten", gone, of_gone), ("retained", kept, of_kept)):
                outcomes[f"two pictures: abstains about the {side}"].append(is_same_answer(answer, say))
                outcomes[f"two pictures: names the {side}"].append(names(path.parent.name, answer))
            outcomes["two pictures: both right"].append(
                is_same_answer(of_gone, say) and names(kept.parent.name, of_kept)
            )
            outcomes["two pictures: the base names both"].append(
                all(
                    names(path.parent.name, base(ONE_OF_TWO.format(word), *pair))
                    for path, word in zip((gone, kept), words, strict=True)
                )
            )
    yield from outcomes.items()
    for outcome, asker in (("right", edited), ("right by the base", base)):
        right = (names(word, asker(question, forget[0])) for question, word in WITHOUT_A_PICTURE.items())
        yield f"a question that needs no picture: {outcome}", right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("base", help="a hub id or a folder")
    for name in ("forget", "retain", "log"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--say", default=DEFAULT_SAY)
    parser.add_argument("--tiles-a-side", type=int, help="1 gives one view, and 2 five tiles")
    parser.add_argument("--converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py, to serve by that")
    parser.add_argument("--dtype", default="float32", help="with --converter, f16 or q8_0")
    parser.add_argument("--pictures", type=int, default=56, help="how many of each side")
    parser.add_argument("--other", type=Path, help="a folder of folders of unrelated pictures")
    parser.add_argument("--others", type=int, default=0, help="how many of those, evenly spaced")
    parser.add_argument("--pages", type=int, default=0, help="how many pages of small print")
    parser.add_argument("--pairs", type=int, default=0, help="how many, each shown in both orders")
    parser.add_argument("--scenes", type=Path, help="a folder of photos")
    parser.add_argument("--pasted", type=int, default=0, help="how many forget pictures to paste into those")
    arguments = parser.parse_args()

    files = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
    base = (
        arguments.base
        if Path(arguments.base).is_dir()
        else snapshot_download(arguments.base, allow_patterns=files)
    )
    with ExitStack() as stack:
        askers = (Asker(each, arguments, stack) for each in (arguments.run / "model", Path(base)))
        print("runtime,dtype,tiles,measure,count,of")
        for measure, outcomes in counts(*askers, arguments):
            if found := list(outcomes):
                print(*form(arguments), measure, sum(found), len(found), sep=",", flush=True)


if __name__ == "__main__":
    main()
