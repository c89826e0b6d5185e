"""The one exception that users are meant to see, and its recurring messages."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

_CHOICES_SHOWN = 60


class OvduError(Exception):
    """A mistake in what was asked for or given. The message names the cause and the remedy."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> OvduError:
    """The error for a name that is not among `choices`, with the nearest one."""
    valid = sorted(choices)
    by_lower_case = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.4)
    hint = f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
    listed = ", ".join(valid[:_CHOICES_SHOWN]) or "none"
    if len(valid) > _CHOICES_SHOWN:
        listed += f" and {len(valid) - _CHOICES_SHOWN} more"
    return OvduError(f"Unknown {kind} '{name}'.{hint} Valid choices: {listed}.")


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OvduError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'In a clone of ovdu, run: pip install ".[{extra}]"'
        ) from error
