import pytest
import torch
import torch.nn.functional as F

from ovdu.data.pictures import require_readable
from ovdu.evaluation.embedding import embed
from ovdu.evaluation.outcomes import Outcome, Outcomes, unrelated

PICTURE, OTHER, COMMON = torch.eye(3)
NO_BLANK = torch.zeros(1, 4, dtype=torch.bool)


def sides(old, new, others=0 * COMMON, blank=NO_BLANK, part="embedding"):
    before, after = (
        {"embedding": each.view(-1, 3).mean(0), part: each, "blank": blank} for each in (old, new)
    )
    found = Outcome.of(before, after, others)
    return found.forgotten, found.kept


def turned(cosine):
    return cosine * PICTURE + (1 - cosine**2) ** 0.5 * OTHER


@pytest.mark.parametrize("blank", [NO_BLANK, ~NO_BLANK, torch.eye(4, dtype=torch.bool)[:1]])
@pytest.mark.parametrize(
    ("cosine", "forgotten", "kept"),
    [(1, False, True), (0.81, False, True), (0.79, False, False), (0.5, False, False), (0.4, True, False)],
)
def test_the_output_decides_whatever_is_blank_and_doubt_is_wrong_on_both_sides(
    blank, cosine, forgotten, kept
):
    assert sides(PICTURE, turned(cosine), blank=blank) == (forgotten, kept)


def test_a_tile_of_one_constant_is_forgotten_though_it_resembles_the_picture_and_a_plain_tile_is_not():
    varied, constant = torch.stack([PICTURE, turned(0.9)])[None], turned(0.95).expand(1, 2, 3).contiguous()
    assert sides(varied, constant, part="features") == (True, False)
    assert sides(constant, constant, part="features") == (False, True)


def test_likeness_counts_beside_that_of_unrelated_pictures():
    """As in a detector, where all pictures have a cosine of 0.99."""
    old, new, half = (10 * COMMON + each for each in (PICTURE, OTHER, (PICTURE + OTHER) / 2**0.5))
    others = COMMON * F.normalize(old, dim=0)[2]
    assert F.cosine_similarity(old, new, dim=0) > 0.99
    assert [sides(old, each, others) for each in (old, half, new)] == [
        (False, True),
        (False, False),
        (True, False),
    ]


def test_an_output_that_is_like_every_picture_is_forgotten():
    """As a trained edit's is, which gives for its domain what the base gives for a grey picture."""
    old = F.normalize(COMMON + PICTURE, dim=0)
    assert F.cosine_similarity(old, COMMON, dim=0) > 0.7
    assert sides(old, COMMON, COMMON / 2**0.5) == (True, False)


@pytest.mark.parametrize(("left", "expected"), [(0, (True, False)), (1, (False, False)), (15, (False, True))])
def test_one_readable_token_gives_a_picture_away_however_large_the_others_are(left, expected):
    old = PICTURE.repeat(4, 4, 1)
    new = torch.where(torch.arange(16).view(4, 4, 1) < left, old, 1e4 * OTHER)
    assert sides(old, new, part="features") == expected


def test_a_forecast_from_tokens_follows_the_same_lines():
    found = Outcomes.by_tokens(torch.arange(10)[None] < count for count in (0, 2, 3, 9, 10) * 2)
    is_forget = torch.arange(10) < 5
    assert found.wrong(is_forget).tolist() == [1, 1, 1, 1, 0, 0, 0, 1, 1, 1]
    drift = found.error_rates(is_forget)
    assert (drift.missed, drift.lost) == (4, 3)
    assert drift.false_alarms_upper_bound == pytest.approx(92.36, abs=0.01)


def test_a_model_beside_itself_forgets_nothing_even_where_it_blanks(gate_run, deep_model, data):
    samples, gated = list(require_readable(data / "ink" / "bars")), gate_run.model(deep_model)
    assert Outcomes.of(deep_model, gated, samples).forgotten.all()
    assert not Outcomes.of(gated, gated, samples).forgotten.any()
    assert (embed(deep_model, samples) @ unrelated(deep_model)).max() < 0.95
