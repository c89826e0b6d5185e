"""ADU (Kawamura et al., 2025): learn prompts that separate the domains and raise the forget ones' entropy.

L = CE(retain) − H(forget) + γ·CE(domain classifier) − λ·MMD²(between domains). The model stays frozen.
"""

import math
from itertools import combinations
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from ovdu.config import Cost, Grid
from ovdu.errors import OvduError
from ovdu.examples import Examples
from ovdu.methods.training.descent import Descent
from ovdu.methods.training.loop import Terms
from ovdu.methods.training.losses import masked_mean
from ovdu.methods.training.settings import LoopSettings
from ovdu.methods.training.trainer import Outputs, Trainer
from ovdu.models import prompts
from ovdu.models.devices import send
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.progress import warn

_WARM_UP_RATE = 1e-5
_PROMPT_STD = 0.02


class AduSettings(LoopSettings):
    """The defaults follow the authors' code, where it differs from their paper."""

    grid: ClassVar[Grid] = {"domain_weight": (3, 10, 30), "mmd_weight": (0, 0.5, 2, 10)}

    text_prompts: Literal["learned", "fixed"] = "learned"
    """`fixed` keeps the run's templates."""
    prompt_tokens: PositiveInt = 8
    """Each prompt has this many tokens."""
    first_prompted: PositiveInt | Literal["pool"] = 1
    """Vision prompts start at this block. Without `augment`, those before it run once a picture."""
    prompt_depth: PositiveInt = 9
    """Prompts end at this block of each tower, if it is that deep."""
    pool_prompts: bool = True
    """SigLIP's pooling head reads the prompts, as CLIP's class token does."""
    instance_prompts: bool = True
    """The last prompted vision block gets prompts generated from each picture (InstaPG)."""
    forget_loss: Literal["entropy", "uniform"] = "entropy"
    """Raise the entropy, or lower the cross-entropy to the uniform distribution."""
    domain_weight: float = Field(30, ge=0)
    """This is γ, which weights the domain classifier's cross-entropy."""
    mmd_weight: float = Field(0.5, ge=0)
    """This is λ, which weights the squared MMD."""
    mmd_input: Literal["logits", "embeddings"] = "logits"
    """The MMD compares the domain classifier's outputs, or its inputs."""
    head_outputs: Literal["cells", "domains"] = "cells"
    """With `cells` the domain classifier has domains × classes outputs, and only the first are targets."""
    augment: bool = True
    learning_rate: float = Field(2.5e-3, gt=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD uses this momentum."""
    weight_decay: float = Field(5e-4, ge=0)
    warm_up: float = Field(0.02, ge=0, lt=1)
    """This share of the steps runs first, at a rate of 1e-5."""
    batch_size: int = Field(128, ge=2)
    steps: PositiveInt = 100
    epochs: PositiveInt | None = 50

    def prompted_depths(self, model: Model) -> range:
        tower = model.tower
        first = tower.pool_depth if self.first_prompted == "pool" else self.first_prompted - 1
        last = min(tower.block_count, self.prompt_depth)
        if self.first_prompted != "pool" and first >= last:
            raise OvduError(
                f"first_prompted is {first + 1}, past the last block that gets prompts: prompt_depth is "
                f"{self.prompt_depth}, and the model has {tower.block_count}. Lower it."
            )
        if first == tower.block_count and not self.pool_prompts:
            raise OvduError("first_prompted=pool needs pool_prompts=true, or nothing reads the prompts.")
        return range(first, max(first + 1, last))

    def first_depth(self, model: Model) -> int:
        return self.prompted_depths(model).start

    def cost(self, model: Model, train: Examples) -> Cost:
        return super().cost(model, train)._replace(edit_bytes=0)  # the edit is only a few prompts

    def require_model(self, model: Model) -> None:
        super().require_model(model)
        if model.add_ons:
            raise OvduError(
                f"'{model.name}' already has learned prompts, and new ones would undo what they forget. "
                "Start from its base model, with all the domains in --forget."
            )
        if self.text_prompts == "learned":
            prompts.require_room_in_text(model.text, self.prompt_tokens)

    def loss(self, outputs: Outputs, domain_logits: Tensor, domains: Tensor) -> Terms:
        logits, is_forget = outputs.logits, outputs.is_forget
        retain = masked_mean(F.cross_entropy(logits, outputs.labels, reduction="none"), ~is_forget)
        forget = masked_mean(certainty(logits, self.forget_loss), is_forget)
        domain = F.cross_entropy(domain_logits, send(domains, logits.device))
        mmd = mean_squared_mmd(domain_logits if self.mmd_input == "logits" else outputs.embeddings, domains)
        total = retain + forget + self.domain_weight * domain - self.mmd_weight * mmd
        return {"retain_ce": retain, "forget": forget, "domain_ce": domain, "mmd": mmd, "total": total}


def certainty(logits: Tensor, kind: Literal["entropy", "uniform"]) -> Tensor:
    """Each picture's negative entropy, or its cross-entropy to the uniform distribution."""
    if kind == "uniform":
        return -logits.log_softmax(-1).mean(-1)
    probabilities = logits.softmax(-1)
    return (probabilities * (probabilities + 1e-5).log()).sum(-1)


def squared_mmd(first: Tensor, second: Tensor) -> Tensor:
    """The biased estimate, with a Gaussian kernel as wide as the median distance between the two sets."""
    points, size = torch.cat([first, second]), len(first)
    points = points - points.mean(0)  # or the distances between close points are lost to rounding
    lengths = points.square().sum(1)
    distances = (lengths[:, None] + lengths - 2 * points @ points.T).clamp(min=0)
    kernel = torch.exp(-distances / (2 * distances[:size, size:].detach().median().clamp(min=1e-12)))
    return kernel[:size, :size].mean() + kernel[size:, size:].mean() - 2 * kernel[:size, size:].mean()


def mean_squared_mmd(features: Tensor, domains: Tensor) -> Tensor:
    """The mean over the pairs of domains that have two pictures or more each. `domains` is on the CPU."""
    members = [(domains == domain).nonzero()[:, 0] for domain in domains.unique()]
    groups = [features[send(indices, features.device)] for indices in members if len(indices) > 1]
    pairs = [squared_mmd(*pair) for pair in combinations(groups, 2)]
    return torch.stack(pairs).mean() if pairs else features.new_zeros(())


def learning_rates(peak: float, steps: int, warm_up: float) -> list[float]:
    """A constant warm-up, followed by cosine decay from `peak`."""
    early = int(warm_up * steps + 1e-9)
    cosine = [peak * (1 + math.cos(math.pi * step / (steps - early))) / 2 for step in range(steps - early)]
    return [min(peak, _WARM_UP_RATE)] * early + cosine


def adu(model: Model, train: Examples, validation: Examples, settings: AduSettings) -> Edit:
    settings.require_model(model)
    if train.keep:
        warn("adu has no anchor, so --keep has no effect.")
    trainer = Trainer(model, train, settings)
    names = sorted({sample.domain for sample in train.samples})
    domains = torch.tensor([names.index(sample.domain) for sample in train.samples])

    generator = torch.Generator().manual_seed(train.seed)
    add_ons = _new_prompts(model, settings, generator)
    head_outputs = len(names) * (len(train.classes) if settings.head_outputs == "cells" else 1)
    head = _new_head(trainer.text, head_outputs, generator)

    def loss(outputs: Outputs) -> Terms:
        return settings.loss(outputs, F.linear(outputs.embeddings, **head), domains[list(outputs.indices)])

    parameters = {name: tensor.requires_grad_() for name, tensor in (add_ons | head).items()}
    rates = learning_rates(settings.learning_rate, len(trainer.batches), settings.warm_up)
    descent = Descent(parameters, rates, settings.weight_decay, settings.momentum)
    place = {prompts.START: settings.prompted_depths(model).start, prompts.POOLED: settings.pool_prompts}
    edit = Edit(add_ons=add_ons | {name: torch.tensor(float(value)) for name, value in place.items()})
    return trainer.fit(loss, lambda: edit, descent.step)


def _new_prompts(model: Model, settings: AduSettings, generator: torch.Generator) -> dict[str, Tensor]:
    def draw(blocks: int, width: int) -> Tensor:
        return _PROMPT_STD * torch.randn((blocks, settings.prompt_tokens, width), generator=generator)

    width = model.tower.width(model.weights)
    tensors = {prompts.VISION: draw(len(settings.prompted_depths(model)), width)}
    if settings.instance_prompts:
        tensors |= prompts.new_generator(width, generator)
    if settings.text_prompts == "learned":
        tensors[prompts.TEXT] = draw(min(len(model.text.blocks), settings.prompt_depth), model.text.width)
    return {name: tensor.to(model.device) for name, tensor in tensors.items()}


def _new_head(embeddings: Tensor, outputs: int, generator: torch.Generator) -> dict[str, Tensor]:
    """The domain classifier, initialised as `nn.Linear` would be, but from the run's own generator."""
    bound = embeddings.shape[-1] ** -0.5
    return {
        name: torch.empty(shape).uniform_(-bound, bound, generator=generator).to(embeddings.device)
        for name, shape in (("weight", (outputs, embeddings.shape[-1])), ("bias", (outputs,)))
    }
