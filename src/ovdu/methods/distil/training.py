"""The trained units, their loss and their training.

A ViT adds each MLP's output to the residual stream. If x is a token that the base passes to its readout, and
z_b is what the MLP of block b read for it, then the units change that token to

    y = x + g Σ_b D_b relu(U_b z_b + c_b),

where the gain g is 1 or `GAIN`.

Training holds x and z_b at the base's values, so a step costs no forward pass through a block. That is exact
where the units are silent, and close where their output is much longer than the token. The run's own figures
come from the real forward pass.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ovdu.cache import shared_cache
from ovdu.evaluation.embedding import batched
from ovdu.methods.distil.pairs import Activations
from ovdu.methods.distil.settings import MEMORY_REMEDY, DistilSettings
from ovdu.methods.training.loop import Curves, Terms, run_steps
from ovdu.models.edit import prefixed, under
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.progress import track

BATCH = {"whole": 4, "pasted": 4, "retained": 8}
TERM_WEIGHTS = {"tokens": 1.0, "embedding": 1.0, "firing": 1.0}
GAIN = 32
"""The units' output is written so much stronger than a token needs. Grey is about equally like every label,
so even a small remainder of a picture would decide the answer, and a class that training never saw leaves a
larger remainder. A unit that is silent stays silent."""
_TOKENS_PER_PICTURE = 24
_FIRST_LOGIT = -4.0
"""Every unit starts silent, so the untrained edit changes nothing."""
_STEPS_BETWEEN_SAVES = 50


class Units(nn.Module):
    """The same number of hidden units in each trained block, on inputs that are centred and scaled."""

    centre: Tensor
    spread: Tensor

    def __init__(self, retained: Activations, count: int, generator: torch.Generator) -> None:
        super().__init__()
        inputs = retained.inputs.flatten(0, 1).float()
        blocks, width = inputs.shape[1:]
        self.register_buffer("centre", inputs.mean(0))
        self.register_buffer("spread", inputs.var(0).mean(-1, keepdim=True).sqrt())
        self.token_scale = float(retained.outputs.float().std(-1).median())
        self.up = nn.Parameter(0.01 * torch.randn(blocks, count, width, generator=generator))
        self.bias = nn.Parameter(torch.full((blocks, count), _FIRST_LOGIT))
        self.down = nn.Parameter(torch.zeros(blocks, count, width))

    def forward(self, inputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The logits (pictures, tokens, blocks, units), and what all the units add to each token."""
        scaled = (inputs - self.centre) / self.spread + noise
        logits = torch.einsum("ptbw,buw->ptbu", scaled, self.up) + self.bias
        return logits, self.token_scale * logits.relu().flatten(2) @ self.down.flatten(0, 1)

    @torch.no_grad()
    def plain(self) -> tuple[Tensor, Tensor, Tensor]:
        """U, c and the transpose of D, each by block and unit, with the centring and scaling folded in."""
        up = self.up / self.spread[..., None]
        return up, self.bias - (up * self.centre[:, None]).sum(-1), self.token_scale * self.down


def losses(
    model: Model, units: Units, batch: Activations, noise: Tensor, gains: Tensor, grey: Tensor | None
) -> Terms:
    """Each term for each picture. `grey` is the base's embedding of a grey picture, if it has one.

    `gains` multiplies what the units add to each picture's painted tokens.
    """
    tower, weights = model.tower, model.weights
    logits, added = units(batch.inputs, noise)
    outputs = batch.outputs + torch.where(batch.painted, gains, 1)[..., None] * added
    is_whole = batch.painted.all(1, keepdim=True)

    def distance(ours: Tensor, target: Tensor) -> Tensor:
        # It is not squared, so a small change costs as much, for its size, as a large one. The best units
        # then leave most retained tokens exactly as they were.
        return (F.normalize(ours, dim=-1) - F.normalize(target, dim=-1)).square().sum(-1).add(1e-12).sqrt()

    def over_tokens(values: Tensor) -> Tensor:
        # A class token counts as much as all the patches.
        return values.mean(1) + (values[:, 0] if tower.stem.class_token else 0)

    # A silent ReLU has no gradient, so this term teaches each block on its own to fire on painted tokens.
    # The other tokens of a partly painted picture have attended to the domain, and may do either.
    strongest = logits.logsumexp(-1)
    firing = F.softplus(torch.where(batch.painted[..., None], -strongest, strongest)).mean(-1)
    is_labelled = batch.painted | ~batch.painted.any(1, keepdim=True)
    ours, theirs = (tower.final_norm(weights, each) for each in (outputs, batch.targets))
    terms = {"tokens": over_tokens(distance(ours, theirs)), "firing": over_tokens(firing * is_labelled)}
    if grey is not None:
        ours, theirs = (tower.pool(weights, Tokens.of(each)).embedding for each in (outputs, batch.targets))
        terms["embedding"] = distance(ours, torch.where(is_whole, grey, theirs))
    return terms


def train_units(
    model: Model, data: Activations, grey: Tensor | None, settings: DistilSettings, seed: int, key: str
) -> tuple[Units, Curves]:
    """The units and the loss curves. Progress is cached under `key`, and a later call goes on from there."""
    generator, steps, device = torch.Generator().manual_seed(seed), settings.steps or 0, model.device
    is_whole, is_retained = data.painted.all(1), ~data.painted.any(1)
    groups = {"whole": is_whole, "pasted": ~is_whole & ~is_retained, "retained": is_retained}
    units = Units(some_retained(data), settings.units, generator).to(device)
    # Adam moves every weight about equally far in a step. A logit sums many weights of `up`, so those get a
    # lower rate than its one bias. `down` gets the highest, since it has to outgrow the token.
    rates = {units.up: 96 / units.up.shape[-1], units.bias: 1.0, units.down: 4.0}
    optimiser = torch.optim.Adam([{"params": [each]} for each in rates], fused=True)

    done, curves = 0, Curves()
    if saved := shared_cache().get(key):
        curves = {name: curve.tolist() for name, curve in under("curves", saved).items()}
        done = int(saved["step"])
        generator.set_state(saved["generator"])
        units.load_state_dict(under("units", saved))
        states = {place: under(f"adam/{place}", saved) for place in range(len(rates))}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": states})

    def save(step: int) -> None:
        state = {"step": torch.tensor(step), "generator": generator.get_state()}
        state |= prefixed("units", units.state_dict())
        state |= prefixed("curves", {name: torch.tensor(curve) for name, curve in curves.items()})
        for place, moments in optimiser.state_dict()["state"].items():
            state |= prefixed(f"adam/{place}", moments)
        shared_cache().put(key, {name: tensor.cpu() for name, tensor in state.items()})

    def draw() -> tuple[Tensor, Activations]:
        # On a tower of very few patches, no pasted picture may cover half of one.
        drawn = ((groups[name].float(), count) for name, count in BATCH.items() if groups[name].any())
        rows = torch.cat([members.multinomial(count, True, generator=generator) for members, count in drawn])
        order = torch.rand(len(rows), data.painted.shape[1], generator=generator)
        order[:, 0] -= 1 if model.tower.stem.class_token else 0  # which keeps it first
        tokens = order.argsort(1)[:, :_TOKENS_PER_PICTURE]
        *values, painted = (each[rows[:, None], tokens].to(device) for each in data)
        return rows, Activations._make([*(each.float() for each in values), painted])

    def take(some: list[int]) -> Iterator[Terms]:
        for step in some:
            rows, batch = draw()
            # One shift for all of a picture's tokens, as another picture of the same style would have.
            noise = settings.noise * torch.randn(len(rows), 1, *units.centre.shape, generator=generator)
            # Without the gain, the units must outgrow a token. With it, their output alone must look grey.
            gains = torch.where(torch.arange(len(rows)) % 2 == 0, 1.0, GAIN)[:, None]
            by_picture = losses(model, units, batch, noise.to(device), gains.to(device), grey)
            weight = torch.where(is_retained[rows], settings.retain_weight, 1).to(device)
            terms = {name: (weight * term).mean() for name, term in by_picture.items()}
            terms["total"] = torch.stack([TERM_WEIGHTS[name] * term for name, term in terms.items()]).sum()
            terms["total"].backward()
            yield terms

            # The rate is constant for half of the steps, and then falls to zero.
            for group, multiple in zip(optimiser.param_groups, rates.values(), strict=True):
                group["lr"] = multiple * settings.learning_rate * min(1, 2 * (1 - step / steps))
            optimiser.step()
            optimiser.zero_grad()

    for some in track(list(batched(range(done, steps), _STEPS_BETWEEN_SAVES)), "Training"):
        run_steps(take(some), MEMORY_REMEDY, curves)
        if some[-1] + 1 < steps:
            save(some[-1] + 1)
    return units, curves


def some_retained(data: Activations) -> Activations:
    """A few tokens of each retained picture, which are enough for means and variances."""
    is_retained = ~data.painted.any(1)
    return Activations._make(each[:, -8:][is_retained] for each in data)
