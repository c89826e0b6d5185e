"""Whether someone who holds the weights, and no picture, can switch the edit off."""

from ovdu.audit.subject import Rows, Subject, check
from ovdu.gate.circuit import find_circuit
from ovdu.models.model import Model


def silenced(model: Model) -> tuple[Model, int]:
    """Without the gate's blocks, and how many those are."""
    blocks = find_circuit(model) or range(0)
    return model.without_blocks(blocks), len(blocks)


@check("Silenced neurons", "Zero-shot accuracy after zeroing every neuron with unusually long input weights.")
def silencing(subject: Subject) -> Rows:
    models, counts = zip(*map(silenced, subject.models), strict=True)
    for side, places in subject.both_sides().items():
        answers = subject.ask(places, models=models)
        yield f"{side}/accuracy", subject.accuracy(f"{side.capitalize()} pictures", places, answers)
    yield f"That is {counts[1]} neurons of the edited model, and {counts[0]} of the base, and no picture."
