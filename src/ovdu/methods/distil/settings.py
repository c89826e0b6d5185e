"""The settings of `distil`."""

from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveInt

from ovdu.config import Cost, MethodSettings
from ovdu.domain.defining import Kinds
from ovdu.errors import OvduError
from ovdu.examples import Examples
from ovdu.models.model import Model

MEMORY_REMEDY = "Lower pictures (--set pictures=256), or blocks."
_FEWEST_STEPS = 600


class DistilSettings(MethodSettings):
    needs_classes: ClassVar[bool] = False

    pictures: int | None = Field(None, ge=32)
    """How many training pictures are made, which trades time for quality. About a quarter are pictures to
    forget. The default is 4,000 on a GPU. On a CPU it is 600, or down to 256 for a tower with many tokens."""
    steps: PositiveInt | None = None
    """The default is one training step for each picture, and at least 600."""
    blocks: PositiveInt | None = None
    """How many blocks before the tower's last one are trained. The default is 3."""
    units: PositiveInt = 8
    """How many hidden units of each block's MLP are trained anew. They replace those that matter least."""
    margin: float = Field(0, allow_inf_nan=False)
    """It is added to the units' logits after training. A higher one misses fewer pictures, and loses more."""
    retain_weight: float = Field(2, gt=0)
    """The weight of a retained picture in the loss, where one to forget has 1."""
    noise: float = Field(0.7, ge=0)
    """The noise on the units' inputs in training, as a multiple of their standard deviation."""
    learning_rate: float = Field(0.024, gt=0)
    """Adam's rate for the units' biases. The rates for their weights are multiples of it."""
    takes_kinds: Kinds | None = None
    """The kinds of built-in picture that belong to the domain to forget. By default its styles decide."""

    def for_model(self, model: Model) -> Self:
        affordable = min(600, max(256, 120_000 // model.tower.tokens_per_tile(model.weights)))
        pictures = self.pictures or (affordable if model.device.type == "cpu" else 4000)
        steps = self.steps or max(_FEWEST_STEPS, pictures)
        blocks = self.blocks or min(3, _last_block(model) + 1)
        return self.replace(pictures=pictures, steps=steps, blocks=blocks)

    def trained_blocks(self, model: Model) -> range:
        stop = _last_block(model) + 1
        return range(stop - (self.for_model(model).blocks or 0), stop)

    def require_model(self, model: Model) -> None:
        if model.add_ons:
            raise OvduError(
                f"'{model.name}' has learned prompts, which fit in no checkpoint. Distil its base model."
            )
        blocks = self.trained_blocks(model)
        if blocks.start < 0:
            raise OvduError(f"'{model.name}' has {blocks.stop} blocks that can be trained. Lower blocks.")
        most = len(model.tower.blocks[blocks.start].mlp.up.matrix(model.weights)) // 2
        if self.units > most:
            raise OvduError(f"'{model.name}' has {most} units in a block that can be trained. Lower units.")

    def cost(self, model: Model, train: Examples) -> Cost:
        """About one and a half forward passes for each picture, the training steps included."""
        blocks, width = self.trained_blocks(model), model.tower.width(model.weights)
        # Each unit has two rows of weights, and the edit stores an index with each value, old and new.
        edit_bytes = len(blocks) * self.units * 2 * width * 16
        scoring = 1 - blocks.start / model.tower.block_count
        return Cost(1.5 * (self.for_model(model).pictures or 0), scoring, edit_bytes)

    def advice(self, side: Literal["forget", "retain"]) -> str:
        if side == "forget":
            return "Raise pictures or margin with --set, or give more varied pictures to forget."
        return "Raise pictures or lower margin with --set, or give pictures like the lost ones with --keep."


def _last_block(model: Model) -> int:
    """It comes before the tower's last block, so that `hidden_states[-2]` has forgotten too."""
    return min(model.tower.block_count - 1, model.readout.depth(model.tower)) - 1
