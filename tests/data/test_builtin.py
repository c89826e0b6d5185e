from random import Random

import pytest

from ovdu.data import demo
from ovdu.data.builtin import KINDS, fitting_groups, held_out_pictures
from ovdu.data.builtin.canvas import FOR_FITTING, HELD_OUT
from ovdu.data.pictures import as_sample


def _emoji(assets):
    return assets.figures + assets.things + assets.scenery + assets.specimens


def test_no_two_groups_share_a_photograph_a_font_or_an_emoji():
    used = [
        each for group in (*FOR_FITTING, HELD_OUT) for each in (*group.scenes, *group.fonts, *_emoji(group))
    ]
    assert len(used) == len(set(used))
    assert not set(used) & set("".join(demo._EMOJI.values()))


def test_every_group_has_every_kind_and_no_picture_comes_twice():
    groups = (*fitting_groups(), held_out_pictures())
    for pictures in groups:
        assert {each.domain for each in pictures} == set(KINDS)
    files = [each.picture.read_bytes() for pictures in groups for each in pictures]
    assert len(files) == len(set(files))


@pytest.mark.parametrize("kind", KINDS)
def test_a_picture_depends_on_its_name_alone(kind):
    made = next(each.picture for each in held_out_pictures() if each.domain == kind)
    again = as_sample(KINDS[kind].make(HELD_OUT, Random(made.name)))
    assert again.picture.read_bytes() == made.read_bytes()


def test_the_font_draws_every_emoji_with_outlines_of_its_own():
    """A character that the font lacks would be drawn as nothing, or as the same box as any other."""
    characters = "".join(map(_emoji, (*FOR_FITTING, HELD_OUT)))
    drawn = {demo.emoji_outline(demo.draw_emoji(each)).tobytes() for each in characters + "\u4e00"}
    assert len(drawn) == len(characters) + 1
