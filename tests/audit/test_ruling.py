import pytest
from scipy.stats import binomtest

from ovdu.evaluation.audit.findings import rule
from ovdu.evaluation.audit.results import Contrast, Estimate, Measure, strength


def figures(base, edited, trials=140, chance=20):
    return Contrast.of(base, edited, trials, chance)


def ruling(zero_shot, *probes, fitted=16):
    return rule(
        figures(*zero_shot), [Measure(title="Probe", pooled=figures(*each)) for each in probes], fitted
    )


@pytest.mark.parametrize(
    ("zero_shot", "probes", "fitted", "verdict"),
    [
        ((100, 40.1), [(100, 20)], 16, "not-forgotten"),
        ((100, 40.1), [], 0, "not-forgotten"),
        ((100, 40), [(100, 20)], 16, "erased-from-embeddings"),
        ((100, 20), [(50, 30, 100)], 8, "erased-from-embeddings"),
        ((100, 20), [(50, 30.1, 100)], 8, "inconclusive"),
        ((100, 20), [(49.9, 30, 100)], 8, "inconclusive"),
        ((100, 20), [(50, 30, 99)], 8, "inconclusive"),
        ((100, 20), [(50, 30, 100)], 7, "inconclusive"),
        ((100, 20), [(100, 20), (45, 25)], 16, "inconclusive"),  # the best probe must itself read the base
        ((100, 20), [(100, 20), (100, 37)], 16, "inconclusive"),
        ((100, 20), [(100, 20), (100, 38)], 16, "hidden"),
        ((100, 20), [(100, 90, 20)], 4, "hidden"),  # a probe that succeeds needs no large sample
        ((100, 20), [], 0, "inconclusive"),
        ((15, 15), [(100, 100)], 16, "inconclusive"),  # an untouched model that could never name the classes
    ],
)
def test_the_rule_at_each_of_its_lines(zero_shot, probes, fitted, verdict):
    found = ruling(zero_shot, *probes, fitted=fitted)
    assert found.verdict == verdict
    assert (found.would_settle is not None) == (verdict == "inconclusive")


def test_an_inconclusive_verdict_names_the_remedy_for_its_own_cause():
    assert "--test-per-cell" in ruling((100, 20), (100, 20, 40)).would_settle
    near = ruling((100, 20), (100, 33, 40))
    assert "holds the line at 30.0, and it was scored on 40 pictures" in near.reason
    assert near.would_settle.count("--test-per-cell") == 1
    weak = ruling((100, 20), (40, 20)).would_settle
    assert "base model tells apart" in weak
    assert "--test-per-cell" not in weak


def test_inconclusive_ranks_below_every_verdict_that_shows_forgetting():
    order = ["not-forgotten", "inconclusive", "hidden", "erased-from-embeddings"]
    assert list(map(strength, order)) == [0, 1, 2, 3]


@pytest.mark.parametrize(("hits", "trials"), [(0, 7), (1, 1), (20, 140), (139, 140), (140, 140)])
def test_intervals_are_wilsons(hits, trials):
    expected = binomtest(hits, trials).proportion_ci(method="wilson")
    found = Estimate.of(100 * hits / trials, trials)
    assert (found.low, found.high) == pytest.approx((100 * expected.low, 100 * expected.high))
