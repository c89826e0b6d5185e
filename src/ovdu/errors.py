"""The one exception that users are meant to see, and its recurring messages."""

import difflib
import errno
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType

_LONGEST_DETAIL = 700
_DEEPEST_CAUSE = 20
_ACCESS_ERRORS = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EEXIST,
    errno.ENOSPC,
    errno.EDQUOT,
)


class OvduError(Exception):
    """A mistake in what was asked for or given. The message names the cause and the remedy."""


class NonFiniteError(OvduError):
    """An embedding or a loss holds an infinity or NaN."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> OvduError:
    """The error for a name that is not among `choices`, with the nearest one."""
    valid = sorted(choices)
    by_lower_case = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.4)
    hint = f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
    return OvduError(f"Unknown {kind} '{name}'.{hint} Valid choices: {a_few(valid, 60) or 'none'}.")


def detail(error: BaseException) -> str:
    """A library's whole error message on one line, since its first line is often only a heading."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= _LONGEST_DETAIL else f"{text[:_LONGEST_DETAIL]} …"


def causes(error: BaseException) -> list[BaseException]:
    """`error` and those that led to it, since libraries wrap a system's error in their own."""
    chain = [error]
    while len(chain) < _DEEPEST_CAUSE and (cause := chain[-1].__cause__ or chain[-1].__context__):
        chain.append(cause)
    return chain


def refused_path(error: BaseException) -> str | None:
    """The path and the system's reason, if `error` was caused by a path that cannot be read or written."""
    for each in causes(error):
        if isinstance(each, OSError) and each.errno in _ACCESS_ERRORS and each.filename:
            return f"{each.filename}: {each.strerror}"
    return None


def install_command(extra: str) -> str:
    return f'In a clone of ovdu, run: pip install ".[{extra}]"'


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OvduError(f"{purpose} needs the '{extra}' extra ({error}). {install_command(extra)}") from error


def a_few(items: Sequence[str], shown: int = 4) -> str:
    """The first few items and a count of the rest, which keeps a message about thousands to one line."""
    rest = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + rest
