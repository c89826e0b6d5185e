import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ovdu.methods.training.fisher import diagonal_fisher
from ovdu.methods.training.losses import log_odds_against
from ovdu.methods.training.settings import TrainSettings
from ovdu.methods.training.trainer import Trainer
from tests.plain import load_plain
from tests.tiny import KINDS


def slow_fisher(plain, names, samples, labels, class_names, unit_norm):
    """Equation 2: a backward pass of the library's own model for each picture."""
    weights = [plain.module.get_parameter(name) for name in names]
    totals = dict.fromkeys(names, 0)
    for sample, label in zip(samples, labels, strict=True):
        gradients = torch.autograd.grad(
            F.cross_entropy(plain.logits([sample], class_names)[0], label), weights
        )
        scale = sum(gradient.square().sum() for gradient in gradients) if unit_norm else 1
        for name, gradient in zip(names, gradients, strict=True):
            totals[name] += gradient.square() / scale / len(samples)
    return totals


@pytest.mark.parametrize("unit_norm", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_fisher_equals_the_loop_at_any_depth_and_batch_size(kind, unit_norm, model_of, checkpoint_of, job):
    model, plain, train = model_of(kind), load_plain(checkpoint_of(kind)), job.train
    samples, labels, indices = train.samples[::5], train.labels[::5], list(range(0, len(train), 5))
    for layers in ("all", 1):
        trainer = Trainer(model, train, TrainSettings(layers=layers))
        slow = slow_fisher(plain, trainer.names, samples, labels, train.class_names, unit_norm)
        largest = max(float(values.max()) for values in slow.values())
        for size in (1, 3, len(samples)):
            fast = diagonal_fisher(trainer, indices, size, unit_norm=unit_norm)
            assert_close(fast, slow, rtol=1e-2, atol=1e-5 * largest)


def test_a_confident_model_keeps_the_direction_of_its_gradient():
    logits = torch.tensor([200.0, 0.0, 0.0], requires_grad=True)
    log_odds_against(logits, torch.tensor(0)).backward()
    assert logits.grad.tolist() == [-1, 0.5, 0.5]
