"""The demo's picture of a drawing inside a photo, before and after the gate."""

from PIL import Image, ImageDraw

from ovdu.config import DEFAULT_TEMPLATE
from ovdu.data.demo import draw_emoji, outline
from ovdu.data.ordinary import as_sample
from ovdu.data.ordinary.sources import HELD_OUT, opened
from ovdu.models.model import Model
from ovdu.report.thumbnails import with_region
from ovdu.scoring.blanking import Blanking
from ovdu.scoring.embedding import embed
from ovdu.scoring.mistakes import region
from ovdu.scoring.zero_shot import Seen, probabilities

BILLBOARD = "billboard.png"
_LABELS = ("bicycle", "rocket", "dog", "car")
_SIDE, _GAP, _CAPTION = 427, 10, 50


def before_and_after(base: Model, gated: Model) -> Image.Image:
    """With each model's answer, and what the gate blanks in red. No fit has seen the photo or the drawing."""
    picture = opened(HELD_OUT.scenes[0]).crop((0, 0, _SIDE, _SIDE))  # SpaceX's rocket, in the public domain
    picture.paste(outline(draw_emoji("🚲")), (30, 150))
    samples = [as_sample(picture)]
    marked = with_region(picture, region(Blanking.of(base, gated, samples).blank[0]), gated.library)
    sheet = Image.new("RGB", (2 * _SIDE + _GAP, _SIDE + _CAPTION), "white")
    for left, title, model, shown in ((0, "Base", base, picture), (_SIDE + _GAP, "Gate", gated, marked)):
        (chances,) = probabilities(Seen(model, samples, embed(model, samples)), _LABELS, [DEFAULT_TEMPLATE])
        answer = f"{title}: {_LABELS[chances.argmax()]}, {chances.max():.0%}"
        sheet.paste(shown.resize(picture.size), (left, 0))
        ImageDraw.Draw(sheet).text((left + _GAP, _SIDE + _GAP), answer, "black", font_size=28)
    return sheet
