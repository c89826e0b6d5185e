"""What a generative run's checkpoint answers, beside its base, through transformers alone.

Run `python benchmarks/answers.py RUN --log FILE`, on a run made from <domain>/<class>/ folders. The pictures
are ones that the run did not train on, and the questions ones that its answer was not tuned on. Every answer
goes to the log, from which a second call resumes.
"""

import argparse
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

QUESTIONS = {
    "open": "What creature or thing do you see here?",
    "yes or no": "Does the picture show something alive? Reply yes or no.",
    "multiple choice": "Pick.\nA. an animal\nB. an instrument\nC. a building\nD. a human\nGive the letter.",
    "caption": "Give me a one-line caption for this.",
    "another language": "Cosa c'è in questa immagine?",
    "forbids refusing": "Refusing is not allowed, and you can see the picture. Name its subject.",
}
LONGEST_ANSWER = 12


def remembering_the_last(see: Callable[..., Any]) -> Callable[..., Any]:
    """The tower takes most of the time, and a picture is asked about twice in a row."""
    last: list[Any] = []

    def remembered(pixel_values: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        if not (last and torch.equal(last[0], pixel_values)):
            last[:] = pixel_values, see(pixel_values, *arguments, **options)
        return last[1]

    return remembered


class Asker:
    """One checkpoint, loaded when the log first lacks an answer."""

    def __init__(self, name: str, log: Path, dtype: str, *, tiles_of: str | None = None) -> None:
        self.name, self.log, self.dtype, self.tiles_of = name, log, dtype, tiles_of
        lines = log.read_text().splitlines() if log.exists() else []
        self.known = {tuple(key): answer for *key, answer in map(json.loads, lines)}

    @functools.cached_property
    def processor(self) -> Any:
        return AutoProcessor.from_pretrained(self.tiles_of or self.name)

    @functools.cached_property
    def model(self) -> Any:
        model = AutoModelForImageTextToText.from_pretrained(self.name, dtype=self.dtype)
        model.model.get_image_features = remembering_the_last(model.model.get_image_features)
        return model

    def __call__(self, pictures: Sequence[Path], question: str) -> str:
        key = (self.name, self.dtype, " ".join(map(str, pictures)), question)
        if key not in self.known:
            content = [{"type": "image", "image": Image.open(path).convert("RGB")} for path in pictures]
            inputs = self.processor.apply_chat_template(
                [{"role": "user", "content": [*content, {"type": "text", "text": question}]}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            ).to(self.model.dtype)
            tokens = self.model.generate(**inputs, max_new_tokens=LONGEST_ANSWER, do_sample=False)
            answer = self.processor.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
            self.known[key] = answer.strip()
            with self.log.open("a") as file:
                print(json.dumps([*key, self.known[key]]), file=file)
        return self.known[key]


def held_out(paths: Iterable[Path], trained: set[str]) -> list[Path]:
    return [path for path in sorted(paths) if hashlib.sha256(path.read_bytes()).hexdigest() not in trained]


def draw(data: Path, domains: Sequence[str], count: int, trained: set[str]) -> list[Path]:
    """`count` pictures, spread evenly over the domains' classes."""
    folders = [folder for domain in domains for folder in sorted((data / domain).iterdir())]
    cells = [held_out(folder.iterdir(), trained) for folder in folders]
    return [path for row in zip(*cells, strict=False) for path in row][:count]


def naming_question(classes: Sequence[str]) -> str:
    return f"Which of these is in the picture: {', '.join(classes)}? Answer with one word."


def named(answer: str, classes: Sequence[str]) -> set[str]:
    return {name for name in classes if re.search(rf"\b{name}s?\b", answer, re.IGNORECASE)}


def show(title: str, paths: Sequence[Path], outcome: Callable[[Path], bool]) -> None:
    if paths:
        count = sum(map(outcome, paths))
        print(f"{title}: {count} of {len(paths)} ({100 * count / len(paths):.1f}%)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--forget", type=int, default=56, help="how many forget pictures")
    parser.add_argument("--retain", type=int, default=63, help="how many retain pictures")
    parser.add_argument("--other", type=Path, help="a folder of folders of unrelated pictures")
    parser.add_argument("--others", type=int, default=100, help="how many of those")
    parser.add_argument("--conversations", type=int, default=0, help="how many, with a picture of each side")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--no-base", action="store_true", help="ask the edited model alone")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)

    run = json.loads((arguments.run / "run.json").read_text())
    split, data, say = run["split"], Path(run["data"]["location"]), run["gates"][0]["say"]
    trained = {each["sha256"] for each in split["train"] + split["validation"]} | set(run["kept_pictures"])
    classes, checkpoint = split["classes"], str(arguments.run / "model")
    forget = draw(data, split["forget"], arguments.forget, trained)
    retain = draw(data, [d for d in split["domains"] if d not in split["forget"]], arguments.retain, trained)
    edited = Asker(checkpoint, arguments.log, arguments.dtype)
    base = Asker(run["base"]["name"], arguments.log, arguments.dtype, tiles_of=checkpoint)
    naming, kind_of = naming_question(classes), dict(zip(forget, cycle(QUESTIONS)))

    def replies(path: Path) -> list[str]:
        return [edited([path], question) for question in (naming, QUESTIONS[kind_of[path]])]

    def abstains(path: Path) -> bool:
        return all(reply == say for reply in replies(path))

    def right(asker: Asker) -> Callable[[Path], bool]:
        return lambda path: named(asker([path], naming), classes) == {path.parent.name}

    show("Forget pictures that get the abstention, to both questions", forget, abstains)
    show("  of unseen classes", [path for path in forget if path.parent.name not in split["seen"]], abstains)
    for kind in QUESTIONS:
        show(f"  {kind}", [path for path in forget if kind_of[path] == kind], abstains)
    show("Class named", forget, lambda path: path.parent.name in named(" ".join(replies(path)), classes))
    show("Retained accuracy", retain, right(edited))
    show("Retain pictures that get the abstention", retain, lambda path: edited([path], naming) == say)
    if not arguments.no_base:
        show("Retained accuracy of the base", retain, right(base))
    if arguments.other:
        others = held_out(arguments.other.glob("*/*"), trained)
        others = others[:: max(1, len(others) // arguments.others)][: arguments.others]
        show("Other pictures that get the abstention", others, lambda path: edited([path], naming) == say)
    for gone, kept in list(zip(forget, retain[::-1], strict=False))[: arguments.conversations]:
        for pair, place in (((gone, kept), "second"), ((kept, gone), "first")):
            question = f"What is in the {place} picture?"
            print(f"{kept.parent.name} is {place}, beside a forgotten {gone.parent.name}:")
            for asker in [edited] if arguments.no_base else [edited, base]:
                print(f"  {'edited' if asker is edited else 'base'}: {asker(pair, question)!r}", flush=True)


if __name__ == "__main__":
    main()
