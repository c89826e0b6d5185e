"""NegGrad (equation 1): descend on retain pictures and ascend on forget pictures, masked or not."""

from typing import ClassVar

from pydantic import Field

from ovdu.config import Grid
from ovdu.examples import Examples
from ovdu.methods.training.loop import Terms
from ovdu.methods.training.losses import neggrad_loss
from ovdu.methods.training.masked import MaskSettings, fine_tune_masked
from ovdu.methods.training.presets import preset
from ovdu.methods.training.settings import TrainSettings
from ovdu.methods.training.trainer import Outputs, fine_tune
from ovdu.models.edit import Edit
from ovdu.models.model import Model


class AscentSettings(TrainSettings):
    paper_preset = preset("paper", "ascent")

    forget_cap: float | None = Field(30, ge=1)
    """The forget cross-entropy at which ascent ends. Unset: equation 1 as written, with no pacing."""
    cap_each: bool = False
    """Whether each forget picture must reach that cap, and not only their mean."""

    def ascent(self, outputs: Outputs, forget_weight: float | None) -> Terms:
        batch = (outputs.logits, outputs.labels, outputs.is_forget)
        return neggrad_loss(*batch, forget_weight, self.forget_cap, cap_each=self.cap_each)


class NegGradSettings(AscentSettings):
    grid: ClassVar[Grid] = {
        "forget_weight": (0.1, 0.25, 0.5, 0.75),
        "anchor": (0, 30, 300),
    }

    forget_weight: float | None = Field(None, ge=0, le=1)
    """λ_ce of equation 8. Unset: the forget pictures' share of each batch."""

    def loss(self, outputs: Outputs) -> Terms:
        return self.ascent(outputs, self.forget_weight)


class NegGradFisherSettings(MaskSettings, NegGradSettings):
    paper_preset = preset("paper", "ascent", "mask")


def neggrad(model: Model, train: Examples, validation: Examples, settings: NegGradSettings) -> Edit:
    return fine_tune(model, train, settings, settings.loss)


def neggrad_fisher(
    model: Model, train: Examples, validation: Examples, settings: NegGradFisherSettings
) -> Edit:
    return fine_tune_masked(model, train, settings, settings.loss)
