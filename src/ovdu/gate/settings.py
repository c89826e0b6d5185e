"""The gate's settings."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from ovdu.config import DEFAULT_SAY, MethodSettings
from ovdu.errors import OvduError
from ovdu.models.ledger import SiteName
from ovdu.models.model import Model

_LONGEST_SAY = 300


def _sayable(text: str) -> str:
    if not 0 < len(text.strip()) <= _LONGEST_SAY:
        raise OvduError(
            f"--say is {'too long' if text.strip() else 'empty'}. Give 1 to {_LONGEST_SAY} characters."
        )
    return text.strip()


class GateSettings(MethodSettings):
    needs_classes: ClassVar[bool] = False

    site: SiteName = "tokens"
    """`tokens` blinds the tower. `pool` changes the embedding alone, and drifts least."""
    say: Annotated[str, AfterValidator(_sayable)] | None = None
    """What a generative model answers about a gated picture. Unset: what its gates say, or the default."""
    false_alarm_percent: float = Field(1, gt=0, le=50)
    """The share of retained pictures that the gate may take."""
    max_miss_percent: float = Field(30, ge=0, lt=100)
    """No checkpoint is written if the detector misses more of the held-out forget pictures."""
    min_cosine: float = Field(0.998, gt=0, lt=1)
    """At the pool, the gate takes as many neurons as leave retained embeddings this close."""
    augment: bool = True
    """Also fit on one recompressed, shrunk or mirrored view of each picture."""

    def words(self, model: Model) -> str:
        earlier = next(filter(None, (gate.say for gate in model.ledger.records)), None)
        if self.say and not model.talks:
            raise OvduError(f"'{model.name}' does not answer in words. Leave out --say.")
        if self.say and earlier and self.say != earlier:
            raise OvduError(f"The gates of a tower share one answer, here {earlier!r}. Leave out --say.")
        return self.say or earlier or DEFAULT_SAY
