"""The gate's settings."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field, PositiveInt

from ovdu.config import MethodSettings, Names
from ovdu.data.builtin import KINDS
from ovdu.errors import OvduError
from ovdu.names import match_name

_LONGEST_SAY = 300


def _sayable(text: str) -> str:
    if not 0 < len(text.strip()) <= _LONGEST_SAY:
        raise OvduError(
            f"--say is {'too long' if text.strip() else 'empty'}. Give 1 to {_LONGEST_SAY} characters."
        )
    return text.strip()


def _known_kinds(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(match_name("kind of built-in picture", name, KINDS) for name in names)


class GateSettings(MethodSettings):
    version: ClassVar[int] = 4
    needs_classes: ClassVar[bool] = False

    say: Annotated[str, AfterValidator(_sayable)] | None = None
    """What a generative model answers about a blanked picture. Unset: what its gates say, or the default."""
    regions: bool = False
    """Also find the domain inside other pictures. A detector's gate and a generative model's always do."""
    false_alarm_percent: float = Field(1, gt=0, le=50)
    """The false positive rate to aim for. A lower one loses fewer pictures, and misses more."""
    max_miss_percent: float = Field(30, ge=0, lt=100)
    """No checkpoint is written if the classifier misses more of the held-out forget pictures."""
    augment: bool = True
    """Also fit on some of the pictures recompressed, and on some shrunk."""
    takes_kinds: Annotated[Names, AfterValidator(_known_kinds)] | None = None
    """The kinds of built-in picture that belong to the domain to forget. Unset: its styles decide."""
    depth: PositiveInt | None = None
    """How many of the tower's blocks come before a model's first gate. Unset: by the kind of tower."""
