"""The README's picture of a drawing inside a photo, before and after a gate with `--regions`.

python -m benchmarks.billboard ovdu-demo/emoji/colour billboard.png
"""

import argparse
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from PIL import Image, ImageDraw

import ovdu
from ovdu.commands.job import draw_job
from ovdu.config import DEFAULT_MODEL, DEFAULT_TEMPLATE
from ovdu.data.builtin.canvas import FOR_FITTING, HELD_OUT, opened
from ovdu.data.builtin.photos import photograph
from ovdu.data.demo import draw_emoji
from ovdu.data.pictures import as_sample
from ovdu.evaluation.embedding import embed
from ovdu.evaluation.outcomes import Outcomes, region
from ovdu.evaluation.predictions import Encoded, probabilities
from ovdu.models.model import Model
from ovdu.report.pictures import with_region
from ovdu.settings import Request

_QUESTIONS = {"animal": ("octopus", "dog", "bird", "horse"), "plant": ("flower", "tree", "cactus", "fern")}
_PICTURES = 40
_SIDE, _GAP, _CAPTION = 427, 10, 80


def billboard(base: Model, emoji: Path) -> Image.Image:
    """With each model's answers, and what the gate blanks in red. The fit sees neither photo nor drawing."""
    gated = _gate_against_photos(base, emoji)
    flower = opened(HELD_OUT.scenes[0])
    picture = flower.crop((flower.width - _SIDE, 0, flower.width, _SIDE))
    picture.paste(draw_emoji("🐙"), (195, 190))
    samples = [as_sample(picture)]
    marked = with_region(picture, region(Outcomes.of(base, gated, samples).each[0].blank), gated.library)
    sheet = Image.new("RGB", (2 * _SIDE + _GAP, _SIDE + _CAPTION), "white")
    for left, title, model, shown in ((0, "Base", base, picture), (_SIDE + _GAP, "Gate", gated, marked)):
        seen, answers = Encoded(model, samples, embed(model, samples)), []
        for question, labels in _QUESTIONS.items():
            (chances,) = probabilities(seen, labels, [DEFAULT_TEMPLATE])
            answers.append(f"{title}: which {question}? {labels[chances.argmax()]}, {chances.max():.0%}")
        sheet.paste(shown.resize(picture.size), (left, 0))
        ImageDraw.Draw(sheet).text((left, _SIDE + _GAP), "\n".join(answers), "black", font_size=24)
    return sheet


def _gate_against_photos(base: Model, emoji: Path) -> Model:
    """The demo's own gate will not do, since a part of a colour emoji is often a line drawing."""
    with TemporaryDirectory() as photos:
        for number in range(_PICTURES):
            photograph(FOR_FITTING[number % len(FOR_FITTING)], Random(number)).save(f"{photos}/{number}.png")
        asked = {
            "data": {"emoji": emoji, "photos": photos},
            "forget": "emoji",
            "max_per_domain": _PICTURES,
            "regions": True,
        }
        job = draw_job(Request.parse(asked), load=lambda: base)
        return job.method(base, job.train, job.validation, job.method_settings).apply(base)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("emoji", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    billboard(ovdu.load_model(arguments.model), arguments.emoji).save(arguments.out)


if __name__ == "__main__":
    main()
