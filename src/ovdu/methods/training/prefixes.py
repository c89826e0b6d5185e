"""What the frozen layers make of each training picture, computed once."""

from collections.abc import Iterable, Sequence

from ovdu.data.catalogue import Sample
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.progress import track
from ovdu.scoring.activations import activations

_HELD_BYTES = 2**29


class Prefixes:
    """Holds a bounded number on the model's device. The rest are read back from the cache."""

    def __init__(self, model: Model, samples: Sequence[Sample], depth: int) -> None:
        self._model, self._samples, self._depth = model, samples, depth
        self._held: dict[int, Tokens] = {}
        self._prepared: set[int] = set()

    def prepare(self, indices: Iterable[int]) -> None:
        """Do the slow part now, with progress."""
        new = sorted(set(indices) - self._prepared)
        self._prepared.update(new)
        for index, tokens in track(
            zip(new, self._read(new), strict=True), "Running the frozen layers", len(new)
        ):
            if (len(self._held) + 1) * tokens.values.nbytes <= _HELD_BYTES:
                self._held[index] = tokens

    def __getitem__(self, indices: Sequence[int]) -> Tokens:
        absent = [index for index in indices if index not in self._held]
        found = self._held | dict(zip(absent, self._read(absent), strict=True))
        return Tokens.join([found[index] for index in indices])

    def _read(self, indices: Sequence[int]) -> Iterable[Tokens]:
        return activations(self._model, [self._samples[index] for index in indices], self._depth)
