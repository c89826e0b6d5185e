"""What a training is told: its schedule, its layers and its aids."""

import math
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt

from ovdu.config import Grid, MethodSettings, unset_if_none
from ovdu.errors import OvduError
from ovdu.examples import Examples
from ovdu.methods.training.batches import draw_batches, shuffled_epochs
from ovdu.models.model import Model
from ovdu.models.tower import PIXELS

PRESETS = tomllib.loads(files(__package__).joinpath("presets.toml").read_text(encoding="utf-8"))


def preset(name: str, *tables: str) -> Mapping[str, Any]:
    """What the preset changes in every training, and then what these tables of it do."""
    changes = (PRESETS[name][table] for table in ("training", *tables))
    return {key: unset_if_none(value) for table in changes for key, value in table.items()}


class LoopSettings(MethodSettings):
    """What every training has. As it stands, it runs shuffled epochs through the whole tower."""

    learning_rate: float = Field(2e-3, gt=0)
    weight_decay: float = Field(1e-2, ge=0)
    batch_size: int = Field(24, ge=6)
    steps: PositiveInt = 48
    epochs: PositiveInt | None = None
    """If set, it decides the number of steps."""
    augment: bool = False
    """Crop and flip each picture at random, anew at each step. The frozen layers then run at each, too."""
    micro_batch: PositiveInt = 8
    """Pictures whose activations are held at once. It bounds memory and leaves the gradient as it is."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the forward pass in training, over fp32 weights. `auto` is bfloat16 on CUDA alone."""

    def for_model(self, model: Model) -> Self:
        """With a value for each setting that depends on the kind of tower."""
        return self

    def steps_for(self, train: Examples) -> int:
        return self.epochs * math.ceil(len(train) / self.batch_size) if self.epochs else self.steps

    def batches_for(self, train: Examples) -> list[list[int]]:
        return shuffled_epochs(train, self.batch_size, self.steps_for(train))

    def first_depth(self, model: Model) -> int:
        return PIXELS

    def require_runnable(self, model: Model, validation: Examples) -> None:
        """Raise what the method would, so that a sweep knows before its first job."""
        if not model.readout.has_one_embedding:
            raise OvduError(
                f"This method trains against a text tower, and '{model.name}' "
                f"{model.readout.manner}. Use --method gate."
            )


class TrainSettings(LoopSettings):
    """For training the weights of the last layers."""

    paper_preset = preset("paper")
    plain_preset = preset("plain")
    plain_grid: ClassVar[Grid] = {"learning_rate": (1e-4, 3e-4, 1e-3), "steps": (12, 24), "epochs": (None,)}

    layers: PositiveInt | Literal["all"] = 1
    """How many of the last layers train. The last is SigLIP's pooling head, or CLIP's last block."""
    anchor: float = Field(30, ge=0)
    """The weight that holds retained embeddings at the base model's."""
    token_sample: int | None = Field(None, ge=2)
    """Each step sees so many of a picture's tokens. Unset: all."""
    token_noise: float = Field(0.0, ge=0)
    """Each step moves a picture's tokens one random way, by this share of their spread."""

    def batches_for(self, train: Examples) -> list[list[int]]:
        """The anchor's pictures of `keep` come last, numbered on from the others."""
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
