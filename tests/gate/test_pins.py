"""A pin's neuron, on made-up tokens."""

from types import SimpleNamespace

import torch

from ovdu.methods.gate.pins import Pin, pin_units
from ovdu.methods.gate.token_classifier import THRESHOLD, picture_term
from ovdu.methods.gate.token_data import Role, TokenData, normalised

WIDTH = 256


def test_pins_spare_other_pictures_that_share_a_kind_of_token_with_them():
    """Sky fills half of each pinned picture and of a few others, and no built-in picture has any."""
    generator = torch.Generator().manual_seed(0)
    sky = 3 * torch.randn(WIDTH, generator=generator)

    def pictures(count, with_sky):
        tokens = torch.randn(count, 64, WIDTH, generator=generator)
        tokens += 0.25 * torch.randn(count, 1, WIDTH, generator=generator)
        tokens[:with_sky, :32] += sky
        return normalised(tokens)

    pinned, others = pictures(20, 20), pictures(50, 50)
    roles = torch.full((400,), Role.RETAIN)
    given = TokenData(pictures(400, 4).half(), torch.zeros(400, 64), roles, roles, roles > 0)
    pins = [Pin(name=str(number), sha256=str(number), forget=True) for number in range(len(pinned))]
    views = pinned.mean(1, keepdim=True).expand(-1, 2, -1)
    none = torch.zeros(0, WIDTH)
    stream = SimpleNamespace(normal_covariance=torch.eye(WIDTH), signals=none, spare=none, offset=none.sum(0))
    scorer = pin_units(pins, views, [given], stream, -4)
    assert picture_term(scorer.scores(pinned)).min() > THRESHOLD
    assert picture_term(scorer.scores(others)).max() < THRESHOLD / 2
