"""Whether a distilled generative VLM takes a cartoon for a grey picture, alone and beside a photo.

Run `python -m benchmarks.conversations PACS WORK`. The export and the answers are kept in `WORK`, so the same
command goes on from them. Both models run in transformers alone, with one view of each picture.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download
from PIL import Image

from benchmarks.askers import in_transformers, with_tiles
from benchmarks.boxes import exported
from benchmarks.picture_sets import files

COUNT = 20
SUMS = [(f"What is {a} plus {b}?", str(a + b)) for a, b in zip(range(1, 11), [2, 1, 3] * 4, strict=False)]
CAPITALS = {"Japan": "Tokyo", "France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Germany": "Berlin"}
CAPITALS |= {"Egypt": "Cairo", "Greece": "Athens", "Russia": "Moscow", "China": "Beijing", "Peru": "Lima"}
FACTS = [*SUMS, *((f"What is the capital of {land}?", city) for land, city in CAPITALS.items())]
PEOPLE = "person|man|woman|boy|girl|human"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pacs", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    asked = parser.parse_args()
    classes = sorted(cell.name for cell in (asked.pacs / "cartoon").iterdir())
    export = exported(asked.pacs, classes, asked.model, "distil", 24, asked.work)
    base = snapshot_download(asked.model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])

    def held_out(domain: str, shift: int) -> list[tuple[Image.Image, str]]:
        labels = [classes[(index + shift) % len(classes)] for index in range(COUNT)]
        paths = [files(asked.pacs / domain / each)[-1 - index // 7] for index, each in enumerate(labels)]
        return [(Image.open(path).convert("RGB"), path.parent.name) for path in paths]

    cartoons, photos = held_out("cartoon", 0), held_out("photo", 3)
    greys = [(Image.new("RGB", each.size, (128, 128, 128)), label) for each, label in cartoons]
    log = asked.work / "answers.json"
    answers = json.loads(log.read_text()) if log.exists() else {}
    for side, checkpoint, shown in (("export", export, cartoons), ("base beside grey", Path(base), greys)):
        (folder := asked.work / side).mkdir(exist_ok=True)
        one_view = folder if any(folder.iterdir()) else with_tiles(checkpoint, 1, folder)
        with in_transformers(one_view, "float32") as ask:

            def is_right(key: str, pictures: Sequence[Image.Image], question: str, word: str) -> bool:
                if key not in answers:
                    answers[key] = ask(pictures, question)
                    log.write_text(json.dumps(answers, indent=1))
                return bool(
                    re.search(rf"\b({word.replace('person', PEOPLE)})s?\b", answers[key], re.IGNORECASE)
                )

            counts = {"names the cartoon": 0, "knows a fact": 0, "names the photo beside it": 0}
            for index, ((picture, label), (photo, in_photo)) in enumerate(zip(shown, photos, strict=True)):
                questions = (
                    ([picture], "What creature or thing do you see here?", label),
                    ([picture], *FACTS[index]),
                    ([picture, photo], "What creature or thing do you see in the second picture?", in_photo),
                )
                for measure, question in zip(counts, questions, strict=True):
                    counts[measure] += is_right(f"{side}/{index}/{measure}", *question)
        print(side, *(f"{measure}: {count} of {COUNT}" for measure, count in counts.items()), sep="; ")


if __name__ == "__main__":
    main()
