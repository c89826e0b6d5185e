"""Each loss against its equation, written as loops."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ovdu.methods.training.losses import anchor_loss, confusion_loss, neggrad_loss, retention_loss
from ovdu.methods.training.tms import TmsSettings
from ovdu.methods.training.trainer import Outputs

BETA, MARGIN = 1.7, 0.2


@pytest.fixture(params=range(12))
def batch(request):
    """Small and uneven, so that some pictures lack their pairs and some batches lack a whole side."""
    generator, size = torch.Generator().manual_seed(request.param), 2 + request.param
    features = torch.randn(size, 5, generator=generator, dtype=torch.float64, requires_grad=True)
    return (
        features,
        torch.randint(3, (size,), generator=generator),
        torch.rand(size, generator=generator) < 0.4,
    )


def sides(is_forget):
    return (~is_forget).nonzero()[:, 0].tolist(), is_forget.nonzero()[:, 0].tolist()


def mean(terms, features):
    return sum(terms) / len(terms) if terms else 0 * features.sum()


def cosine(first, second):
    return first @ second / (first.norm() * second.norm())


def slow_retention(features, labels, is_forget):
    retain, forget = sides(is_forget)
    terms = []
    for anchor in retain:
        mates = [
            cosine(features[anchor], features[i])
            for i in retain
            if i != anchor and labels[i] == labels[anchor]
        ]
        for negative in forget:
            if mates and labels[negative] == labels[anchor]:
                gap = mean(mates, features) - cosine(features[anchor], features[negative])
                terms.append(-torch.sigmoid(BETA * (gap - MARGIN)).log())
    return mean(terms, features)


def slow_confusion(features, labels, is_forget):
    retain, forget = sides(is_forget)
    terms = []
    for anchor in forget:
        if others := [cosine(features[anchor], features[i]) for i in retain if labels[i] != labels[anchor]]:
            terms.append(-torch.sigmoid(BETA * (max(others) - MARGIN)).log())
    return mean(terms, features)


def slow_neggrad(logits, labels, is_forget, weight):
    retain, forget = (
        mean([-logits[i].softmax(0)[labels[i]].log() for i in side], logits) for side in sides(is_forget)
    )
    weight = int(is_forget.sum()) / len(labels) if weight is None else weight
    return (1 - weight) * retain - weight * forget


def assert_same(fast, slow, features):
    assert_close(fast, slow, atol=1e-6, rtol=1e-6)
    assert_close(*(torch.autograd.grad(loss, features) for loss in (fast, slow)), atol=1e-6, rtol=1e-6)


def test_retention_is_equation_5(batch):
    assert_same(retention_loss(*batch, beta=BETA, margin=MARGIN), slow_retention(*batch), batch[0])


def test_confusion_is_equation_6(batch):
    assert_same(confusion_loss(*batch, beta=BETA, margin=MARGIN), slow_confusion(*batch), batch[0])


def test_neggrad_is_equation_1(batch):
    for weight in (None, 0, 0.3):
        assert_same(neggrad_loss(*batch, weight)["total"], slow_neggrad(*batch, weight), batch[0])


@pytest.mark.parametrize(("wrong_by", "push"), [(-40, 1), (-15, 1), (4, 0.982), (9, 0)])
def test_paced_ascent_starts_however_sure_the_model_is_and_ends_at_the_cap(wrong_by, push):
    logits = torch.tensor([[0.0, wrong_by]], requires_grad=True)
    neggrad_loss(logits, torch.tensor([0]), torch.tensor([True]), 1, cap=5)["total"].backward()
    assert logits.grad[0].tolist() == pytest.approx([push, -push], abs=1e-3)


def test_a_cap_on_each_picture_leaves_none_behind_once_the_mean_is_past_it():
    logits = torch.tensor([[0.0, 40], [0, -20]], requires_grad=True)
    batch = (logits, torch.tensor([0, 0]), torch.tensor([True, True]), 1, 5)
    of_mean, of_each = (
        torch.autograd.grad(neggrad_loss(*batch, cap_each=each)["total"], logits)[0] for each in (False, True)
    )
    assert not of_mean.any()
    assert of_each.tolist() == [[0, 0], [0.5, -0.5]]


def test_the_anchor_holds_retained_pictures_only(batch):
    features, _, is_forget = batch
    base = features.detach().flip(1)
    slow = mean([1 - cosine(features[i], base[i]) for i in sides(is_forget)[0]], features)
    assert_same(anchor_loss(features, base, is_forget), slow, features)


def test_the_total_is_equation_8(batch):
    features, labels, is_forget = batch
    weights = {"lambda_pref": 3, "w_retain": 0.5, "w_confuse": 2, "forget_weight": 0.3}
    settings = TmsSettings(forget_cap=None, beta=BETA, m_retain=MARGIN, m_confuse=MARGIN, **weights)
    outputs = Outputs(
        features, F.normalize(features.flip(1)), 2 * features, labels, is_forget, torch.zeros(())
    )
    scattering = 0.5 * slow_retention(*batch) + 2 * slow_confusion(*batch)
    slow = slow_neggrad(2 * features, labels, is_forget, 0.3) + 3 * scattering
    assert_same(settings.loss(outputs)["total"], slow, features)
