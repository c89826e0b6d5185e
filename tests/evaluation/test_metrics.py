import pytest
import torch
from scipy.stats import binom

from ovdu.data.catalogue import Picture, Sample
from ovdu.evaluation.metrics import harmonic_mean, score, upper_bound


@pytest.mark.parametrize(("forget", "retain", "hm"), [(53.33, 63.24, 53.71), (0, 100, 100), (100, 0, 0)])
def test_hm_is_that_of_table_1(forget, retain, hm):
    assert harmonic_mean(forget, retain) == pytest.approx(hm, abs=0.005)


def test_accuracies_are_pooled_over_pictures_and_told_apart_by_seen_class():
    rows = ["ink a a", "ink a b", "ink b a", "ink b a", "neon a a", "neon a a", "neon b b", "sand b a"]
    domains, labels, given = zip(*map(str.split, rows), strict=True)
    samples = [Sample(Picture("", *cell, None, None), "") for cell in zip(domains, labels, strict=True)]
    scores = score(samples, torch.tensor(list(map("ab".index, given))), "ab", forget=["ink"], seen=["a"])
    assert (scores.forget_accuracy, scores.retain_accuracy, scores.hm, scores.accuracy) == (25, 75, 75, 50)
    assert (scores.seen.forget_accuracy, scores.seen.retain_accuracy) == (50, 100)
    assert (scores.unseen.forget_accuracy, scores.unseen.retain_accuracy) == (0, 50)
    assert scores.by_domain == {"ink": 25, "neon": 100, "sand": 0}
    assert scores.forget_answers == {"a": 3, "b": 1}
    assert scores.commonest_answer == 75


@pytest.mark.parametrize(("count", "total"), [(0, 10), (3, 50), (299, 300)])
def test_the_upper_bound_leaves_five_percent(count, total):
    assert binom.cdf(count, total, upper_bound(count, total) / 100) == pytest.approx(0.05)
