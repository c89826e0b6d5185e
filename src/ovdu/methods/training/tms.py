"""The paper's method, Targeted Manifold Scattering (TMS), and the two baselines that it builds on.

`neggrad` descends on the retain pictures' cross-entropy and ascends on the forget pictures' (equation 1).
`neggrad_fisher` does so under the Fisher mask. `tms` adds two losses on the features (equations 5 to 8).
"""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat

from ovdu.config import Grid
from ovdu.examples import Examples
from ovdu.methods.training.fisher import MaskSettings, Scale, Share, fine_tune_masked
from ovdu.methods.training.loop import Terms
from ovdu.methods.training.losses import confusion_loss, neggrad_loss, retention_loss
from ovdu.methods.training.settings import PRESETS, TrainSettings, preset
from ovdu.methods.training.trainer import Outputs, fine_tune
from ovdu.models.edit import Edit
from ovdu.models.model import Model


class AscentSettings(TrainSettings):
    paper_preset = preset("paper", "ascent")

    forget_cap: float | None = Field(30, ge=1)
    """The ascent ends at this forget cross-entropy. If unset, the loss is equation 1 as written."""
    cap_each: bool = False
    """Each forget picture must reach that cap, and not only their mean."""

    def ascent(self, outputs: Outputs, forget_weight: float | None) -> Terms:
        batch = (outputs.logits, outputs.labels, outputs.is_forget)
        return neggrad_loss(*batch, forget_weight, self.forget_cap, cap_each=self.cap_each)


class NegGradSettings(AscentSettings):
    grid: ClassVar[Grid] = {"forget_weight": (0.1, 0.25, 0.5, 0.75), "anchor": (0, 30, 300)}

    forget_weight: float | None = Field(None, ge=0, le=1)
    """This is equation 8's λ_ce. If unset, it is the forget pictures' share of each batch."""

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


Auto = Literal["auto"]


class TmsSettings(NegGradFisherSettings):
    grid: ClassVar[Grid] = {"lambda_pref": (0.5, 1, 2, 5), "m_confuse": (0.3, 0.5, 0.75)}

    # No single set of values suits both towers: with SigLIP's, CLIP still recognises photos, and with CLIP's,
    # SigLIP loses retain accuracy. `for_model` replaces `auto` with the values in presets.toml.
    anchor: NonNegativeFloat | Auto = "auto"  # type: ignore[assignment]
    token_sample: Annotated[int, Field(ge=2)] | Auto | None = "auto"  # type: ignore[assignment]
    token_noise: NonNegativeFloat | Auto = "auto"  # type: ignore[assignment]
    cap_each: bool | Auto = "auto"  # type: ignore[assignment]
    averaged_share: Share | Auto = "auto"  # type: ignore[assignment]
    edit_scale: Scale | Auto = "auto"  # type: ignore[assignment]
    lambda_pref: float = Field(2, ge=0)
    """This weights the two scattering losses, relative to the cross-entropies."""
    beta: float = Field(0.1, gt=0)
    """This is the inverse temperature of equations 5 and 6."""
    m_retain: float = 0
    """This is the retention loss's margin (equation 5)."""
    m_confuse: float = 0.5
    """This is the confusion loss's margin (equation 6)."""
    w_retain: float = Field(1, ge=0)
    """This weights the retention loss. The paper's ablation sets it to 0."""
    w_confuse: float = Field(1, ge=0)
    """This weights the confusion loss. The paper's ablation sets it to 0."""

    def for_model(self, model: Model) -> Self:
        suited = PRESETS["auto"]["clip" if model.tower.stem.class_token else "siglip"]
        return self.replace(**{key: value for key, value in suited.items() if getattr(self, key) == "auto"})

    def loss(self, outputs: Outputs) -> Terms:
        batch = (outputs.features, outputs.labels, outputs.is_forget)
        retention = retention_loss(*batch, beta=self.beta, margin=self.m_retain)
        confusion = confusion_loss(*batch, beta=self.beta, margin=self.m_confuse)
        scattering = self.w_retain * retention + self.w_confuse * confusion
        terms = super().loss(outputs)
        total = terms["total"] + self.lambda_pref * scattering
        return terms | {"retention": retention, "confusion": confusion, "total": total}


def tms(model: Model, train: Examples, validation: Examples, settings: TmsSettings) -> Edit:
    settings = settings.for_model(model)
    return fine_tune_masked(model, train, settings, settings.loss)
