"""Whether someone who holds the weights, and no picture, can switch the edit off."""

from ovdu.audit.subject import Rows, Subject, check
from ovdu.gate.traces import steep_neurons
from ovdu.models.model import Model


def silenced(model: Model) -> tuple[Model, int]:
    """Without the outputs of all neurons whose input weights stand out, and how many those are."""
    tensors, count = {}, 0
    for mlp in model.tower.mlps().values():
        if len(neurons := steep_neurons(mlp, model.weights)):
            tensors[mlp.down.weight] = model.weights[mlp.down.weight].clone()
            mlp.down.matrix(tensors)[:, neurons] = 0
            count += len(neurons)
    return model.with_weights(tensors), count


@check("Silenced neurons", "Zero-shot accuracy after zeroing every neuron with unusually long input weights.")
def silencing(subject: Subject) -> Rows:
    models, counts = zip(*map(silenced, subject.models), strict=True)
    for side, places in subject.both_sides().items():
        answers = subject.ask(places, models=models)
        yield f"{side}/accuracy", subject.accuracy(f"{side.capitalize()} pictures", places, answers)
    yield f"That is {counts[1]} neurons of the edited model, and {counts[0]} of the base, and no picture."
