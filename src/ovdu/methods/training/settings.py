"""The settings that the trained methods share, and the presets that change them."""

import math
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from ovdu.config import Cost, Grid, MethodSettings, unset_if_none
from ovdu.errors import OvduError
from ovdu.examples import Examples
from ovdu.methods.training.batches import draw_batches, shuffled_epochs
from ovdu.models.model import Model
from ovdu.models.tower import PIXELS

PRESETS = tomllib.loads(files(__package__).joinpath("presets.toml").read_text(encoding="utf-8"))
_POOL_IN_BLOCKS = 0.06
"""The cost of the last layer with its optimiser step, relative to a block. It computes only one token."""


def preset(name: str, *tables: str) -> Mapping[str, Any]:
    """The values of a preset: its `training` table in `presets.toml`, overridden by each of `tables`."""
    changes = (PRESETS[name][table] for table in ("training", *tables))
    return {key: unset_if_none(value) for table in changes for key, value in table.items()}


class LoopSettings(MethodSettings):
    """The schedule of any training. Unless a subclass says otherwise, it runs through the whole tower."""

    learning_rate: float = Field(2e-3, gt=0)
    """Train at this rate."""
    weight_decay: float = Field(1e-2, ge=0)
    """Decay the weights this much."""
    batch_size: int = Field(24, ge=6)
    """Batch this many pictures."""
    steps: PositiveInt = 48
    """Take this many steps."""
    epochs: PositiveInt | None = None
    """If set, it overrides `steps`."""
    augment: bool = False
    """Crop and flip each picture at random in every step. The frozen layers then run in every step too."""
    micro_batch: PositiveInt = 8
    """Memory holds this many pictures' activations at once. The gradient is unchanged."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Forward passes use this precision, and weights stay in fp32. `auto` is bfloat16 on CUDA only."""

    def steps_for(self, train: Examples) -> int:
        return self.epochs * math.ceil(len(train) / self.batch_size) if self.epochs else self.steps

    def batches_for(self, train: Examples) -> list[list[int]]:
        return shuffled_epochs(train, self.batch_size, self.steps_for(train))

    def first_depth(self, model: Model) -> int:
        """The first layer that gradients must reach. The layers before it are frozen."""
        return PIXELS

    def cost(self, model: Model, train: Examples) -> Cost:
        """A training step costs three forward passes of the trainable layers."""
        tower, depth = model.tower, self.first_depth(model)
        trainable = 1 - max(depth, 0) / (tower.pool_depth + _POOL_IN_BLOCKS)
        per_picture = 3 * trainable + (1 - trainable if self.augment else 0)
        pictures = self.steps_for(train) * min(self.batch_size, len(train))
        edit_bytes = sum(model.weights[name].nbytes for name in tower.names(depth))
        return Cost(pictures * per_picture, trainable, edit_bytes)

    def require_model(self, model: Model) -> None:
        if not model.readout.has_one_embedding:
            raise OvduError(
                f"This method trains against a text tower, and '{model.name}' "
                f"{model.readout.manner}. Use --method gate or --method distil."
            )
        self.first_depth(model)


class TrainSettings(LoopSettings):
    """The settings for fine-tuning the last layers."""

    paper_preset = preset("paper")
    plain_preset = preset("plain")
    plain_grid: ClassVar[Grid] = {"learning_rate": (1e-4, 3e-4, 1e-3), "steps": (12, 24), "epochs": (None,)}

    layers: PositiveInt | Literal["all"] = 1
    """This many of the last layers train. The last is SigLIP's pooling head, or CLIP's last block."""
    anchor: float = Field(30, ge=0)
    """This weights the loss that keeps retained embeddings close to the base model's."""
    token_sample: int | None = Field(None, ge=2)
    """Each step sees this many of a picture's tokens. If unset, it sees all."""
    token_noise: float = Field(0.0, ge=0)
    """Tokens get this much Gaussian noise, relative to their standard deviation."""

    def batches_for(self, train: Examples) -> list[list[int]]:
        """Each batch ends with some `--keep` pictures for the anchor. Their indices start at `len(train)`."""
        count = min(len(train.keep), self.batch_size // 4) if self.anchor else 0
        return [
            batch + [len(train) + (step * count + offset) % len(train.keep) for offset in range(count)]
            for step, batch in enumerate(draw_batches(train, self.batch_size, self.steps_for(train)))
        ]

    def first_depth(self, model: Model) -> int:
        most = model.tower.pool_depth + 1
        if self.layers != "all" and self.layers > most:
            raise OvduError(
                f"layers is {self.layers}, and this model has {most}. Lower it, or give layers=all."
            )
        return PIXELS if self.layers == "all" else most - self.layers
