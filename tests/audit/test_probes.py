from dataclasses import replace

import numpy as np
import pytest
import torch

from ovdu.evaluation.audit import probing
from ovdu.evaluation.audit.probing import PROBES, Probed, fitted_on, probe
from ovdu.evaluation.audit.subject import even_clusters, nearest_cluster


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def accuracies(embeddings, labels):
    return {kind: float(hits.float().mean()) for kind, hits in probe(embeddings, labels).items()}


LABELS = torch.arange(5).repeat(20)
CLASSES_IN_NOISE = normal(5, 256, seed=1)[LABELS] + normal(100, 256)


def test_every_probe_reads_classes_and_none_reads_noise_that_it_could_learn_by_heart():
    assert min(accuracies(CLASSES_IN_NOISE, LABELS).values()) > 0.95
    assert max(accuracies(normal(100, 256), LABELS).values()) < 0.33


def test_whitening_finds_classes_under_loud_directions():
    found = accuracies(CLASSES_IN_NOISE + 1000 * normal(100, 40, seed=2) @ normal(40, 256, seed=3), LABELS)
    assert found["whitened"] > 0.9
    assert found["neighbours"] < 0.4


def test_constant_embeddings_score_chance_without_a_warning(recwarn):
    assert accuracies(torch.ones(100, 8), LABELS) == pytest.approx(dict.fromkeys(PROBES, 0.2))
    assert not recwarn.list


@pytest.mark.parametrize("sizes", [(2, 2), (2, 9, 10), (20, 11, 3, 7)])
def test_each_picture_is_answered_once_by_a_probe_fitted_on_the_promised_number(sizes, monkeypatch):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    fitted_counts, answered = [], []

    def spy(fitted, known, asked):
        assert not set(fitted.argmax(1)) & set(asked.argmax(1))
        fitted_counts.append(np.bincount(known))
        answered.extend(asked.argmax(1))
        return np.zeros(len(asked))

    monkeypatch.setattr(probing, "PROBES", {"spy": spy})
    probe(torch.eye(len(labels)), labels, ["spy"])
    assert sorted(answered) == list(range(len(labels)))
    assert np.min(fitted_counts, axis=0).tolist() == list(map(fitted_on, sizes))


@pytest.mark.parametrize(
    ("sizes", "left_out", "fitted"),
    [((60, 50, 10, 8), ("rungs",), 8), ((110, 9, 8, 1), ("rungs",), 6), ((32, 32, 32, 32), (), 25)],
)
def test_a_small_class_is_left_out_only_where_the_rest_suffice(subject_with, sizes, left_out, fitted):
    subject = subject_with(lambda found: found)
    labels = subject.labels.clone()
    labels[subject.forget] = torch.arange(4).repeat_interleave(torch.tensor(sizes))
    probed = Probed.of(replace(subject, labels=labels))
    assert (probed.left_out, probed.fitted_per_class) == (left_out, fitted)


def test_clusters_are_even_and_follow_the_data():
    clusters = even_clusters(CLASSES_IN_NOISE)
    assert len(set(zip(clusters.tolist(), LABELS.tolist(), strict=True))) == 5
    lopsided = torch.cat([normal(58, 4), 100 + normal(3, 4)])
    assert sorted(even_clusters(lopsided).bincount().tolist()) == [20, 20, 21]


def test_a_picture_does_not_vote_for_its_own_cluster():
    members = normal(100, 256)
    found = nearest_cluster(members, members, LABELS, torch.arange(100))
    assert (found.labels == LABELS).float().mean() < 0.33
    some = torch.arange(7, 100, 3)
    assert nearest_cluster(CLASSES_IN_NOISE[some], CLASSES_IN_NOISE, LABELS, some).labels.equal(LABELS[some])
