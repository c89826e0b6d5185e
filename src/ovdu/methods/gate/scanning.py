"""What an edit does to each picture, and which gate does it. A scan caches nothing, as it may be huge."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ovdu.data.catalogue import Sample
from ovdu.data.pictures import is_transparent
from ovdu.data.views import WITHOUT_ALPHA
from ovdu.evaluation.embedding import activations, overview, read_out, read_tokens, shared_depth
from ovdu.evaluation.outcomes import Outcome, unrelated
from ovdu.methods.gate.ledger import ledger_of, ungated
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens


class Finding(NamedTuple):
    forgotten: bool
    blanked: float
    cosine: float
    gate: str | None


def findings(base: Model, edited: Model, samples: Sequence[Sample]) -> Iterator[Finding]:
    """A transparent picture counts by the rendering of which less is forgotten."""
    depth, gates, others = shared_depth([base, edited]), ledger_of(edited).gates, unrelated(base)

    def read(tokens: Tokens) -> Iterator[Finding]:
        pairs = zip(read_out(base, tokens, depth), read_out(edited, tokens, depth), strict=True)
        for picture, (old, new) in zip(tokens.split(), pairs, strict=True):
            found, blanked = Outcome.of(old, new, others), float(new["blank"].float().mean())
            gate = responsible_gate(picture) if blanked or not found.kept else None
            yield Finding(found.forgotten, blanked, found.cosine, gate)

    def responsible_gate(picture: Tokens) -> str | None:
        """The one with the highest logit. A gate in the pooling head has none, so it is named only alone."""
        if len(gates) > 1 and (scoring := ledger_of(edited).of_tokens):
            values = edited.advance(picture, depth, scoring[0].record.depth).values.cpu()
            logits = {each.record.name: float(each.classifier.logits(values).max()) for each in scoring}
            return max(logits, key=logits.__getitem__)
        return gates[0].record.name if len(gates) == 1 else None

    transparent = list(filter(is_transparent, samples))
    without_alpha = dict(
        zip(transparent, read_tokens(base, transparent, depth, read, WITHOUT_ALPHA, keep=False), strict=True)
    )
    for sample, found in zip(samples, read_tokens(base, samples, depth, read, keep=False), strict=True):
        yield min(found, without_alpha.get(sample, found), key=lambda each: each[:2])


def taken_by_each(model: Model, samples: Sequence[Sample]) -> dict[str, set[Sample]]:
    """By gate: the pictures that its own classifier takes. A gate in the pooling head has none."""
    gates = ledger_of(model).of_tokens
    taken = {gate.record.name: set[Sample]() for gate in gates}
    if gates:
        read = activations(ungated(model), samples, gates[0].record.depth, overview(model))
        for sample, tokens in zip(samples, read, strict=True):
            for gate in (each for each in gates if each.classifier.logits(tokens.values.cpu()) > 0):
                taken[gate.record.name].add(sample)
    return taken
