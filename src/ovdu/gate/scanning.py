"""How far an edit moves each picture, and which gate takes it. Nothing is cached: an index would flood it."""

from collections.abc import Iterator, Sequence

from ovdu.data.catalogue import Sample
from ovdu.gate.detector import NEAR, scores
from ovdu.gate.sites import SITES
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from ovdu.scoring.activations import read_tokens
from ovdu.scoring.embedding import read_out
from ovdu.scoring.metrics import cosines


def cosines_and_gates(
    bare: Model, edited: Model, samples: Sequence[Sample]
) -> Iterator[tuple[float, str | None]]:
    """For each picture: its cosine to the embedding of `bare`, and the gate that scores it highest."""
    last, gates = bare.readout.depth(bare.tower), edited.ledger.gates
    shared = max(
        (depth for depth in range(PIXELS, last + 1) if bare.keys[depth] == edited.keys[depth]), default=PIXELS
    )
    shared = min([shared, *(gate.record.depth for gate in gates)])

    def read(tokens: Tokens) -> Iterator[tuple[float, str | None]]:
        after, depth, votes = read_out(edited, tokens, shared), shared, {}
        for gate in sorted(gates, key=lambda gate: gate.record.depth):
            tokens, depth = bare.advance(tokens, depth, gate.record.depth), gate.record.depth
            by_tile = scores(gate.detector, SITES[gate.record.site].features(bare, depth, tokens).cpu())
            votes[gate.record.name] = [float(tiles.max()) for tiles in by_tile.split(list(tokens.tiles))]
        for place, (old, new) in enumerate(zip(read_out(bare, tokens, depth), after, strict=True)):
            loudest = max(votes, key=lambda name: votes[name][place], default=None)
            is_near = loudest is not None and votes[loudest][place] > -NEAR
            yield float(cosines(old["embedding"], new["embedding"])), loudest if is_near else None

    return read_tokens(bare, samples, shared, read, keep=False)
