"""The pictures of each step."""

import math
import random
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F

from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.evaluation.embedding import activations
from ovdu.examples import Examples
from ovdu.models.devices import send
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from ovdu.progress import track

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


_HELD_BYTES = 2**29


class Prefixes:
    """What the frozen layers make of each picture. Some are held, and the rest read back from the cache."""

    def __init__(self, model: Model, samples: Sequence[Sample], depth: int) -> None:
        self._model, self._samples, self._depth = model, samples, depth
        self._held: dict[int, Tokens] = {}
        self._prepared: set[int] = set()

    def prepare(self, indices: Iterable[int]) -> None:
        """Do the slow part now, with progress."""
        new = sorted(set(indices) - self._prepared)
        self._prepared.update(new)
        for index, tokens in zip(track(new, "Running the frozen layers"), self._read(new), strict=True):
            if (len(self._held) + 1) * tokens.values.nbytes <= _HELD_BYTES:
                self._held[index] = tokens

    def __getitem__(self, indices: Sequence[int]) -> Tokens:
        absent = [index for index in indices if index not in self._held]
        found = self._held | dict(zip(absent, self._read(absent), strict=True))
        return Tokens.join([found[index] for index in indices])

    def _read(self, indices: Sequence[int]) -> Iterable[Tokens]:
        return activations(self._model, [self._samples[index] for index in indices], self._depth)


def perturbed(
    tokens: Tokens, sample: int | None, noise: float, generator: torch.Generator, added: int = 0
) -> Tokens:
    """Each picture as a `sample` of its tokens, all moved one random way, by `noise` times their own spread.

    A few pictures then stand for the region around them, where those of other classes lie. The last `added`
    tokens are learned prompts, which stay as they are.
    """
    views = []
    for whole in tokens.values:
        values, prompts = whole.tensor_split([len(whole) - added])
        # The first token stays, since CLIP reads its class token there.
        others = torch.randperm(len(values) - 1, generator=generator)[: sample and sample - 1] + 1
        chosen = values[send(F.pad(others.sort().values, (1, 0)), values.device)]
        way = send(torch.randn(values.shape[-1], generator=generator), values.device)
        views.append(torch.cat([chosen + noise * chosen.std(-1, keepdim=True) * way, prompts]))
    return tokens.holding(torch.stack(views))


class Crops:
    """What the frozen layers make of each picture, cropped and flipped anew at each `step`."""

    def __init__(self, model: Model, samples: Sequence[Sample], depth: int, seed: int) -> None:
        from torchvision.transforms import v2  # slow to import, and no default run crops

        self._model, self._samples, self._depth, self._seed = model, samples, depth, seed
        self.step = 0
        size = model.library.preprocess(load(samples[0])).values.shape[-2:]
        crop = v2.RandomResizedCrop(size, interpolation=v2.InterpolationMode.BICUBIC)
        self._augment = v2.Compose([crop, v2.RandomHorizontalFlip()])

    def prepare(self, indices: Iterable[int]) -> None:
        """Nothing is kept."""

    @torch.no_grad()
    def __getitem__(self, indices: Sequence[int]) -> Tokens:
        pixels = Tokens.join([self._crop(self._samples[index]) for index in indices])
        return self._model.advance(pixels.to(self._model.device), PIXELS, self._depth)

    def _crop(self, sample: Sample) -> Tokens:
        """The same however often a step reads it, and whatever was read before."""
        seed = random.Random(f"{self._seed}/crops/{self.step}/{sample.sha256}").getrandbits(32)
        with torch.random.fork_rng(devices=()):  # torchvision takes no generator
            torch.default_generator.manual_seed(seed)
            return self._model.library.preprocess(self._augment(load(sample)))
