import pytest
import torch

from ovdu.scoring.blanking import Blanking


def test_a_picture_that_is_blank_in_part_is_neither_missed_nor_lost():
    cosines = torch.tensor([1, 0.1, -0.2, 0.9, 0.3, 1, 0.1, -0.2, 0.7, 0.3])
    blank = tuple(torch.arange(10).flip(0)[None] < count for count in (0, 0, 10, 2, 8) * 2)
    is_forget, found = torch.arange(10) < 5, Blanking(cosines, blank)
    assert found.wrong(is_forget).tolist() == [1, 0, 0, 0, 0, 0, 1, 1, 0, 1]
    assert found.partly(is_forget).tolist() == [0, 0, 0, 1, 1, 0, 0, 0, 1, 0]
    drift = found.drift(is_forget)
    assert (drift.missed, drift.forget_partly, drift.lost, drift.retain_partly) == (1, 2, 3, 1)
    assert drift.false_alarms_upper_bound == pytest.approx(92.36, abs=0.01)


def test_a_retained_picture_is_lost_with_its_class_token():
    first, second = torch.eye(17, dtype=torch.bool)[:2, None]
    found = Blanking.by_tokens([first, second, first[:, :16]])
    assert found.wrong(torch.zeros(3, dtype=torch.bool)).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("tiles", "is_mostly_blank"),
    [([1, 0, 1, 1, 1], True), ([1, 1, 1, 1, 0], False), ([0, 0, 0, 1, 1], False)],
)
def test_a_tiled_picture_is_mostly_forgotten_with_its_overview_and_most_of_its_tiles(tiles, is_mostly_blank):
    blank = torch.tensor(tiles, dtype=torch.bool)[:, None].expand(-1, 16)
    drift = Blanking.by_tokens([blank, torch.zeros_like(blank)]).drift(torch.tensor([True, False]))
    assert (drift.forget_partly, drift.forget_mostly) == (1, is_mostly_blank)
