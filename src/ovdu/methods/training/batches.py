"""The pictures of each step."""

import math
import random
from collections.abc import Sequence

from ovdu.examples import Examples

_PICTURES_PER_CLASS = 8


class _Deck:
    """Deals its items in shuffled passes, and never the same one twice in a hand."""

    def __init__(self, items: Sequence[int], generator: random.Random) -> None:
        self._items, self._generator = items, generator
        self._left: list[int] = []

    def deal(self, count: int) -> list[int]:
        hand, self._left = self._left[:count], self._left[count:]
        if len(hand) < count:
            fresh = self._generator.sample(self._items, len(self._items))
            more = [item for item in fresh if item not in hand][: count - len(hand)]
            hand += more
            self._left = [item for item in fresh if item not in more]
        return hand


def draw_batches(train: Examples, batch_size: int, steps: int) -> list[list[int]]:
    """Indices into `train`, among which equations 5 and 6 find their pairs: two classes or more, each with a
    forget picture and two retain pictures at least. Beyond that the sides keep the data's proportions."""
    generator = random.Random(f"{train.seed}/batches")
    piles: dict[int, tuple[list[int], list[int]]] = {}
    for index, (label, is_forget) in enumerate(
        zip(train.labels.tolist(), train.is_forget.tolist(), strict=True)
    ):
        piles.setdefault(label, ([], []))[is_forget].append(index)
    decks = {label: [_Deck(pile, generator) for pile in sides] for label, sides in piles.items()}
    classes = _Deck(sorted(piles), generator)

    smallest_group = min(_PICTURES_PER_CLASS, len(train) // len(piles))
    class_count = min(len(piles), max(2, batch_size // smallest_group))
    group = batch_size // class_count
    forget_count = max(1, min(group - 2, round(group * float(train.is_forget.float().mean()))))
    counts = (max(2, group - forget_count), forget_count)
    return [
        [
            index
            for label in classes.deal(class_count)
            for deck, count in zip(decks[label], counts, strict=True)
            for index in deck.deal(count)
        ]
        for _ in range(steps)
    ]


def shuffled_epochs(train: Examples, batch_size: int, steps: int) -> list[list[int]]:
    """Every picture once an epoch, in batches of nearly equal size."""
    generator, count = random.Random(f"{train.seed}/batches"), math.ceil(len(train) / batch_size)
    epochs = (generator.sample(range(len(train)), len(train)) for _ in range(math.ceil(steps / count)))
    return [order[start::count] for order in epochs for start in range(count)][:steps]
