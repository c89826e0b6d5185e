"""Which pictures each training step uses, and their input to the first trainable layer."""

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
_HELD_BYTES = 2**29


class _Sampler:
    """Samples without replacement, and reshuffles when it runs out. One draw never holds an item twice."""

    def __init__(self, items: Sequence[int], generator: random.Random) -> None:
        self._items, self._generator = items, generator
        self._left: list[int] = []

    def draw(self, count: int) -> list[int]:
        drawn, self._left = self._left[:count], self._left[count:]
        if len(drawn) < count:
            shuffled = self._generator.sample(self._items, len(self._items))
            more = [item for item in shuffled if item not in drawn][: count - len(drawn)]
            drawn += more
            self._left = [item for item in shuffled if item not in more]
        return drawn


def draw_batches(train: Examples, batch_size: int, steps: int) -> list[list[int]]:
    """Class-balanced batches of indices into `train`.

    Equations 5 and 6 need pairs, so a batch has at least two classes, each with at least one forget picture
    and two retain pictures. Beyond that, forget and retain pictures keep their proportions in the data.
    """
    generator = random.Random(f"{train.seed}/batches")
    by_class: dict[int, tuple[list[int], list[int]]] = {}
    for index, label in enumerate(train.labels.tolist()):
        by_class.setdefault(label, ([], []))[int(train.is_forget[index])].append(index)
    samplers = {label: [_Sampler(side, generator) for side in sides] for label, sides in by_class.items()}
    classes = _Sampler(sorted(by_class), generator)

    fewest_per_class = min(_PICTURES_PER_CLASS, len(train) // len(by_class))
    class_count = min(len(by_class), max(2, batch_size // fewest_per_class))
    per_class = batch_size // class_count
    forget_count = max(1, min(per_class - 2, round(per_class * float(train.is_forget.float().mean()))))
    counts = (max(2, per_class - forget_count), forget_count)
    return [
        [
            index
            for label in classes.draw(class_count)
            for sampler, count in zip(samplers[label], counts, strict=True)
            for index in sampler.draw(count)
        ]
        for _ in range(steps)
    ]


def shuffled_epochs(train: Examples, batch_size: int, steps: int) -> list[list[int]]:
    """Every picture once an epoch, in batches of nearly equal size."""
    generator, count = random.Random(f"{train.seed}/batches"), math.ceil(len(train) / batch_size)
    epochs = (generator.sample(range(len(train)), len(train)) for _ in range(math.ceil(steps / count)))
    return [order[start::count] for order in epochs for start in range(count)][:steps]


class CachedInputs:
    """The frozen layers' output for each picture. What does not fit in memory is read from the disk cache."""

    def __init__(self, model: Model, samples: Sequence[Sample], depth: int) -> None:
        self._model, self._samples, self._depth = model, samples, depth
        self._held: dict[int, Tokens] = {}
        self._prepared: set[int] = set()

    def prepare(self, indices: Iterable[int]) -> None:
        """Run the frozen layers now, under a progress bar of their own, and not inside the first steps."""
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
    """Augment in token space: keep `sample` tokens of each picture, and add noise · std(token) · z to each.

    One Gaussian vector z is drawn for each picture. A few training pictures then cover the region around
    them, where the unseen classes lie. The last `added` tokens are learned prompts, and stay unchanged.
    """
    views = []
    for whole in tokens.values:
        values, prompts = whole.tensor_split([len(whole) - added])
        # The first token stays, since CLIP reads its class token there.
        others = torch.randperm(len(values) - 1, generator=generator)[: sample and sample - 1] + 1
        chosen = values[send(F.pad(others.sort().values, (1, 0)), values.device)]
        direction = send(torch.randn(values.shape[-1], generator=generator), values.device)
        views.append(torch.cat([chosen + noise * chosen.std(-1, keepdim=True) * direction, prompts]))
    return tokens.holding(torch.stack(views))


class CroppedInputs:
    """The frozen layers' output for a random crop and flip of each picture, which changes with `step`."""

    def __init__(self, model: Model, samples: Sequence[Sample], depth: int, seed: int) -> None:
        from torchvision.transforms import v2  # slow to import, and no default run crops

        self._model, self._samples, self._depth, self._seed = model, samples, depth, seed
        self.step = 0
        size = model.library.preprocess(load(samples[0])).values.shape[-2:]
        crop = v2.RandomResizedCrop(size, interpolation=v2.InterpolationMode.BICUBIC)
        self._augment = v2.Compose([crop, v2.RandomHorizontalFlip()])

    def prepare(self, indices: Iterable[int]) -> None:
        """Crops differ in every step, so nothing can be computed ahead."""

    @torch.no_grad()
    def __getitem__(self, indices: Sequence[int]) -> Tokens:
        pixels = Tokens.join([self._crop(self._samples[index]) for index in indices])
        return self._model.advance(pixels.to(self._model.device), PIXELS, self._depth)

    def _crop(self, sample: Sample) -> Tokens:
        """Seeded by the step and the picture, so that SAM's two passes over a batch see the same crop."""
        seed = random.Random(f"{self._seed}/crops/{self.step}/{sample.sha256}").getrandbits(32)
        with torch.random.fork_rng(devices=()):  # torchvision takes no generator
            torch.default_generator.manual_seed(seed)
            return self._model.library.preprocess(self._augment(load(sample)))
