"""What a job will take: its disk from the sizes of its layers, and its time from a short measurement."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch

from ovdu.cache import shared_cache
from ovdu.commands.job import Job
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.evaluation.embedding import batch_size, read_out
from ovdu.methods.gate.circuit import BLOCKS
from ovdu.methods.gate.method import GateSettings, gate_depth
from ovdu.methods.training.adu import AduSettings
from ovdu.methods.training.descent import Descent
from ovdu.methods.training.fisher import MaskSettings
from ovdu.methods.training.sam import SamSettings
from ovdu.methods.training.settings import LoopSettings
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS

_RECORD_BYTES_PER_PICTURE = 200
_PAGE_BYTES = 150_000
_POOL_IN_BLOCKS = 0.03
_MADE_FOR_A_GATE = 320
"""About so many pictures are built in, recompressed or pasted together."""
_TEXT_PASS = 0.3
"""Of a picture's. A prompt has about a third of its tokens."""


@dataclass(frozen=True)
class Work:
    """What a job takes. Its time is in the units that `Pace` measures."""

    trainings: int
    disk_bytes: int
    depth: int
    cached: frozenset[str]
    """The pictures that run to `depth` once for all jobs."""
    passes: float
    """Other work that grows with the pictures, in forward passes of one."""
    updates: int
    """Steps of the last layer, which cost much the same for one picture as for a batch."""
    example: Sample


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    forward: float
    update: float

    @classmethod
    def of(cls, model: Model, example: Sample) -> Self:
        count = min(8, batch_size(model))

        @torch.no_grad()
        def forward() -> None:
            pixels = Tokens.join([model.library.preprocess(load(example)) for _ in range(count)])
            read_out(model, pixels.to(model.device), PIXELS)

        return cls(
            _seconds(forward) / count, _seconds(_update_of(model)) if model.readout.has_one_embedding else 0
        )

    def seconds(self, works: Iterable[Work]) -> float:
        total, cached = 0.0, dict[int, set[str]]()
        for work in works:
            total += work.passes * self.forward + work.updates * self.update
            cached.setdefault(work.depth, set()).update(work.cached)
        return total + sum(map(len, cached.values())) * self.forward


def _update_of(model: Model) -> Callable[[], None]:
    tower = model.tower
    weights = {name: model.weights[name].clone().requires_grad_() for name in tower.names(tower.pool_depth)}
    descent = Descent(weights, 0, 0)
    tokens = Tokens.of(torch.ones(8, tower.tokens_per_tile(model.weights), tower.width(model.weights)))

    @torch.enable_grad()
    def update() -> None:
        embedding = model.with_weights(weights).forward(tokens.to(model.device), tower.pool_depth).embedding
        embedding.sum().backward()
        descent.step()
        embedding.cpu()  # an accelerator only works once it is waited for

    return update


def _seconds(work: Callable[[], None]) -> float:
    work()  # the first call also allocates
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def work_of(job: Job, base: Model) -> Work:
    """Of a method that is neither a training nor the gate, only the scoring is counted."""
    settings, tower = job.method_settings, base.tower
    trainings = job.search.trainings(len(job.split.forget)) if job.settings.select else 1
    tested = [*job.split.test, *(sample for each in job.general for sample in each.samples)]
    judged = job.validation.samples if job.settings.select else ()
    depth = tower.pool_depth
    if isinstance(settings, LoopSettings):
        depth = settings.first_depth(base)
    elif isinstance(settings, GateSettings):
        depth = gate_depth(base, settings)
    trained = (tower.pool_depth - max(depth, 0) + _POOL_IN_BLOCKS) / tower.pool_depth
    cached = {sample.sha256 for sample in (*job.train.samples, *judged, *tested)}
    passes, updates = _training(job, settings, trained) if isinstance(settings, LoopSettings) else (0.0, 0)
    if isinstance(settings, GateSettings):
        cached |= {f"made {number}" for number in range(_MADE_FOR_A_GATE)}
        passes = len(tested) * (trained + BLOCKS / tower.pool_depth)  # the gated model shares no later block
    passes = trainings * (passes + len(judged) * trained) + len(tested) * trained
    picture_bytes = 4 * tower.tokens_per_tile(base.weights) * tower.width(base.weights)
    if not shared_cache().has_room_for(len(tested) * picture_bytes):
        passes += len(tested) * (1 - trained)
    pictures, example = _shared(frozenset(cached)), job.split.test[0]
    return Work(trainings, _disk_bytes(job, base), depth, pictures, passes, trainings * updates, example)


def _training(job: Job, settings: LoopSettings, trained: float) -> tuple[float, int]:
    """Passes and updates. A backward pass costs one forward pass for the inputs, and one for the weights."""
    steps = settings.steps_for(job.train) * (2 if isinstance(settings, SamSettings) else 1)
    pictures = steps * min(settings.batch_size, len(job.train))
    frozen = max(0, 1 - trained) if settings.augment else 0  # no cache holds a new crop
    if isinstance(settings, AduSettings):
        texts = steps * len(job.train.classes) * (settings.text_prompts == "learned")
        return pictures * (2 * trained + frozen) + 2 * texts * _TEXT_PASS, steps
    fisher = 0
    if isinstance(settings, MaskSettings):
        most = settings.fisher_batches * settings.batch_size * (1 + len(job.train.forget))
        fisher = min(len(job.train), most)
    return (pictures + fisher) * (3 * trained + frozen), steps + fisher


@lru_cache
def _shared(pictures: frozenset[str]) -> frozenset[str]:
    """Most jobs of a plan have the same pictures, which are then held once."""
    return pictures


def _disk_bytes(job: Job, base: Model) -> int:
    """As if every weight of the trained layers changed. A method that names no layers counts as one."""
    sizes = [sum(base.weights[name].nbytes for name in layer.names) for layer in base.tower.layers().values()]
    layers = getattr(job.method_settings, "layers", 1)
    trained = sizes[-layers:] if isinstance(layers, int) else sizes
    pictures = len(job.split.train) + len(job.split.validation) + len(job.split.test)
    return sum(trained) + pictures * _RECORD_BYTES_PER_PICTURE + _PAGE_BYTES
