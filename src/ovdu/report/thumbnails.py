"""Pictures as `data:` addresses, small and without their metadata."""

import base64
import io
import math

import numpy as np
from PIL import Image

from ovdu.models.library import Library

_SIZE = (224, 224)
_BLANK_COLOUR = (217, 72, 43)
_BLANK_OPACITY = 150


def thumbnail(image: Image.Image) -> str:
    small, buffer = image.copy(), io.BytesIO()
    small.thumbnail(_SIZE)
    small.info.clear()  # Pillow would copy the file's comment
    small.save(buffer, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def with_region(image: Image.Image, blank: str, library: Library) -> Image.Image:
    """The picture as the processor crops, stretches or pads it, with the tokens that `blank` marks in red."""
    if not blank:
        return image
    black, white = (
        library.preprocess(Image.new("RGB", _SIZE, colour)).values[-1].mean((1, 2), keepdim=True)
        for colour in ("black", "white")
    )
    pixels = 255 * (library.preprocess(image).values[-1] - black) / (white - black)
    seen = Image.fromarray(pixels.clamp(0, 255).round().byte().permute(1, 2, 0).numpy())
    rows = math.isqrt(len(blank) * seen.height // seen.width)
    columns = len(blank) // rows
    patches = np.array(list(blank[-rows * columns :]), dtype=np.uint8)  # without the class token
    mask = Image.fromarray(_BLANK_OPACITY * patches.reshape(rows, columns))
    seen.paste(_BLANK_COLOUR, mask=mask.resize(seen.size, Image.Resampling.NEAREST))
    return seen
