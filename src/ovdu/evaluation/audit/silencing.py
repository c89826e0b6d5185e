"""Whether someone who holds the weights, and no picture, can switch the edit off."""

from ovdu.evaluation.audit.subject import NotMeasuredError, Rows, Subject, check, spread
from ovdu.methods.gate.circuit import find_circuit


@check(
    "Without the gate",
    "Zero-shot accuracy after removing the gate's blocks, which stand out by their weights.",
)
def silencing(subject: Subject) -> Rows:
    base, edited = subject.models
    if not (blocks := find_circuit(edited)):
        raise NotMeasuredError("the tower holds no gate's blocks.")
    # Ruining a model would pass for forgetting, so about as many retain pictures are asked too.
    others = {"retain": spread(subject.retained, len(subject.forget))} if subject.names else {}
    for side, places in ({"forget": subject.forget} | others).items():
        answers = subject.ask(places, models=(base, edited.without_blocks(blocks)))
        yield f"{side}/accuracy", subject.accuracy(f"{side.capitalize()} pictures", places, answers)
