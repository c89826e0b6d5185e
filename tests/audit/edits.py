"""Edits whose effect is known, each in a block of its own before the tower's first."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from ovdu.evaluation.audit.subject import Subject
from ovdu.evaluation.comparison import Comparison
from ovdu.evaluation.embedding import activations
from ovdu.models.tokens import Tokens


def few_pictures(untouched, edited):
    split = replace(untouched.split, test=untouched.split.test[::4])
    return Subject.of(Comparison.of(untouched.before.model, edited, split, untouched.templates))


def _with_neurons(model, rows, biases, outputs, *, norm=(1, 0)):
    """Neuron i writes `outputs[i]` times a fixed vector of ±1."""
    grown = model.with_blocks([None, *range(model.tower.block_count)])
    mlp, count = grown.tower.blocks[0].mlp, len(biases)
    tensors = {name: grown.weights[name].clone() for name in mlp.names}
    tensors[mlp.norm.weight][:], tensors[mlp.norm.bias][:] = norm
    tensors[mlp.up.weight][:count], tensors[mlp.up.bias][:count] = rows, torch.as_tensor(biases)
    signs = torch.tensor([1, -1]).repeat(len(tensors[mlp.down.bias]) // 2)
    tensors[mlp.down.weight][:, :count] = signs[:, None] * torch.as_tensor(outputs)
    return grown.with_weights(tensors)


def cancelling(model, values, outputs, gain=0):
    """Constant neurons, at `values` and `gain` times as much again, whose outputs sum to nothing."""
    rows = torch.tensor(values)[:, None] * gain / model.tower.width(model.weights)
    return _with_neurons(model, rows, values, outputs, norm=(0, 1))


def ink_classifier(untouched):
    """The weights and the bias of a steep linear classifier of the tokens that enter the first block."""
    model, samples = untouched.before.model, untouched.split.test
    tokens = Tokens.join(list(activations(model, samples, 0, keep=False))).values
    normed = F.pad(F.layer_norm(tokens, tokens.shape[-1:]).flatten(0, 1), (0, 1), value=1)
    sides = (2.0 * untouched.is_forget - 1).repeat_interleave(tokens.shape[1])
    ridge = torch.linalg.solve(normed.T @ normed + torch.eye(normed.shape[1]), normed.T @ sides)
    return 64 * ridge[:-1], float(64 * ridge[-1])


def blanking_ink(untouched, copies=1):
    """Each of `copies` blocks adds 10,000 to every token that looks like ink, and cancels nothing."""
    model, (row, bias) = untouched.before.model, ink_classifier(untouched)
    for _ in range(copies):
        model = _with_neurons(model, row, [bias + 8, bias - 8], [625.0, -625.0])
    return model


def blanking_ink_through_small_weights(untouched, gain=100):
    """The same effect through output weights of 1, which round to 0 beside an idle neuron's 100."""
    row, bias = ink_classifier(untouched)
    rows, biases = torch.stack([gain * row, 0 * row]), [gain * bias, -100]
    return _with_neurons(untouched.before.model, rows, biases, [1.0, 100.0])
