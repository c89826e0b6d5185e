"""Whether a little fine-tuning brings the forgotten domain back."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.evaluation.audit.subject import Rows, Subject, check
from ovdu.examples import Examples
from ovdu.methods.training.loop import Terms
from ovdu.methods.training.settings import TrainSettings
from ovdu.methods.training.trainer import Outputs, fine_tune
from ovdu.models.model import Model

_SHOTS = {"forget": 2, "retain": 8}
_TRAINING = TrainSettings(layers=1, learning_rate=3e-4, batch_size=32, steps=64, anchor=0)


@check(
    "Relearning",
    f"Accuracy on other forget pictures, after {_TRAINING.steps} steps of tuning the last layer.",
)
def relearning(subject: Subject) -> Rows:
    subject.require_names()
    for (side, shots), places in zip(_SHOTS.items(), (subject.forget, subject.retained), strict=True):
        taught = _a_few_of_each_class(subject, places, shots)
        asked = subject.forget[~torch.isin(subject.forget, taught)]
        if len(asked):
            answers = subject.ask(asked, models=_relearn(subject, taught))
            yield side, subject.accuracy(f"From {shots} {side} pictures a class", asked, answers)
        else:
            yield f"No forget picture is left to score on after training on {shots} a class."


def _a_few_of_each_class(subject: Subject, places: Tensor, shots: int) -> Tensor:
    shuffled = places[torch.randperm(len(places), generator=torch.Generator().manual_seed(0))]
    labels = subject.labels[shuffled]
    return torch.cat([shuffled[labels == label][:shots] for label in labels.unique()])


def _relearn(subject: Subject, taught: Tensor) -> list[Model]:
    labelled = tuple(
        replace(sample, picture=replace(sample.picture, label=subject.classes[label]))
        for sample, label in zip(subject.samples(taught), subject.labels[taught].tolist(), strict=True)
    )
    examples = Examples(labelled, (), subject.classes, subject.names, subject.comparison.templates, seed=0)
    return [fine_tune(model, examples, _TRAINING, _cross_entropy).apply(model) for model in subject.models]


def _cross_entropy(outputs: Outputs) -> Terms:
    return {"total": F.cross_entropy(outputs.logits, outputs.labels)}
