"""Sorting pictures into piles by words, beside any labels that they have."""

from collections.abc import Collection, Sequence

import torch

from ovdu.data.catalogue import UNSORTED, Sample
from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.scoring.embedding import embed
from ovdu.sorting.cutting import score_heap
from ovdu.sorting.piles import FORGET, RETAIN, UNSURE, Heap, Place, pile_of
from ovdu.sorting.words import Words

_FEWEST_SHARE, _FEWEST = 0.001, 3


class LopsidedError(OvduError):
    """It carries the heap, so that its page can be written."""

    def __init__(self, message: str, heap: Heap) -> None:
        super().__init__(message)
        self.heap = heap


def sort_heap(model: Model, samples: Sequence[Sample], words: Words, forget: Collection[str] = ()) -> Heap:
    """`forget` names domains. A picture that has a domain keeps its side."""
    labels = [0 if each.domain == UNSORTED else 1 if each.domain in forget else -1 for each in samples]
    scores = score_heap(model, embed(model, samples), words, torch.tensor(labels))
    places = (
        Place(FORGET if label > 0 else RETAIN, score, "label") if label else Place(pile_of(score), score)
        for label, score in zip(labels, (round(each, 3) for each in scores.tolist()), strict=True)
    )
    return Heap(dict(zip(samples, places, strict=True)), words)


def require_both_sides(heap: Heap, fewest: int = _FEWEST) -> None:
    counts = heap.counts
    fewest = max(fewest, round(_FEWEST_SHARE * len(heap.places)))
    for pile, amount, flag in ((FORGET, "nothing", "--describe"), (RETAIN, "everything", "--unlike")):
        if counts[pile] < fewest:
            found = (
                f"{counts[FORGET]} pictures to forget, {counts[RETAIN]} to retain and {counts[UNSURE]} "
                f"unsure, where each side needs {fewest}"
            )
            if heap.is_from_manifest:
                raise OvduError(f"The manifest has {found}. Move more to {pile}, or sort more pictures.")
            raise LopsidedError(
                f"The words match almost {amount}: {found}. Give {flag} other words, add pictures, or move "
                "some in the review page and unlearn from the file that it saves.",
                heap,
            )
