"""One picture inside another, as on a billboard, a screen or a poster."""

from random import Random

from PIL import Image, ImageEnhance, ImageOps

from ovdu.data.views import recompress

_SCENE_SIDE = 448
_SIDES = 0.25, 0.65
"""The insert's, as a share of the scene's."""
_TILT_DEGREES = 12


def pasted(insert: Image.Image, scene: Image.Image, chance: Random) -> tuple[Image.Image, Image.Image]:
    """The scene, made square, with the insert somewhere in it; and the mask of where that is."""
    side = int(_SCENE_SIDE * chance.uniform(*_SIDES))
    board = ImageOps.fit(insert, (side, int(side * chance.uniform(0.8, 1.1))))
    board = ImageEnhance.Brightness(board).enhance(chance.choice((1, chance.uniform(0.65, 1))))
    tilt = chance.choice((0, chance.uniform(-_TILT_DEGREES, _TILT_DEGREES)))
    board = board.convert("RGBA").rotate(tilt, Image.Resampling.BICUBIC, expand=True)
    layer, square = (
        Image.new("RGBA", (_SCENE_SIDE, _SCENE_SIDE)),
        ImageOps.fit(scene, (_SCENE_SIDE, _SCENE_SIDE)),
    )
    layer.paste(
        board, (chance.randint(0, _SCENE_SIDE - board.width), chance.randint(0, _SCENE_SIDE - board.height))
    )
    square.paste(layer, mask=layer)
    return recompress(square, chance.randint(40, 95)), layer.getchannel("A")
