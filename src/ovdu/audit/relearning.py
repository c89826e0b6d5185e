"""Whether a little fine-tuning brings the forgotten domain back."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.audit.results import Check, Measure
from ovdu.audit.subject import NEEDS_NAMES, Subject
from ovdu.methods.examples import Examples
from ovdu.methods.training.trainer import Outputs, Terms, TrainSettings, fine_tune
from ovdu.scoring.embedding import embed_with_each

_FORGET_SHOTS = 2
_RETAIN_SHOTS = 8
_TRAINING = TrainSettings(layers=1, learning_rate=3e-4, batch_size=32, steps=64, anchor=0)


def relearning(subject: Subject) -> Check:
    title = "Relearning"
    description = (
        f"Zero-shot accuracy on other forget pictures, after {_TRAINING.steps} steps of fine-tuning "
        "the last layer."
    )
    if not subject.names:
        return Check(title=title, description=description, notes=(NEEDS_NAMES,))
    measures, notes = {}, []
    for side, places, shots in (
        ("forget", subject.forget, _FORGET_SHOTS),
        ("retain", subject.retained, _RETAIN_SHOTS),
    ):
        taught = _a_few_of_each_class(subject, places, shots)
        asked = subject.forget[~torch.isin(subject.forget, taught)]
        if len(asked):
            measures[side] = _relearn(subject, f"From {shots} {side} pictures a class", taught, asked)
        else:
            notes.append(f"No forget picture is left to score on after training on {shots} a class.")
    return Check(title=title, description=description, measures=measures, notes=tuple(notes))


def _a_few_of_each_class(subject: Subject, places: Tensor, shots: int) -> Tensor:
    shuffled = places[torch.randperm(len(places), generator=torch.Generator().manual_seed(0))]
    labels = subject.labels[shuffled]
    return torch.cat([shuffled[labels == label][:shots] for label in labels.unique()])


def _relearn(subject: Subject, title: str, taught: Tensor, asked: Tensor) -> Measure:
    labelled = tuple(
        replace(sample, picture=replace(sample.picture, label=subject.classes[label]))
        for sample, label in zip(subject.samples(taught), subject.labels[taught].tolist(), strict=True)
    )
    examples = Examples(labelled, (), subject.classes, subject.names, subject.comparison.templates, seed=0)
    answers = []
    for model in subject.models:
        tuned = fine_tune(model, examples, _TRAINING, _cross_entropy).apply(model)
        answers.append(subject.answers(tuned, embed_with_each([model, tuned], subject.samples(asked))[1]))
    return subject.accuracy(title, asked, answers)


def _cross_entropy(outputs: Outputs) -> Terms:
    return {"total": F.cross_entropy(outputs.logits, outputs.labels)}
