"""Progress, warnings and notes. The library prints nothing itself, but passes them to any listeners."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from ovdu.errors import a_few

T = TypeVar("T")


class Listener:
    """Ignores everything. Subclass it to show progress or warnings."""

    def track(self, items: Iterable[T], description: str, total: int | None) -> Iterable[T]:
        return items

    def warn(self, message: str) -> None:
        pass

    def note(self, message: str) -> None:
        pass


_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `items`, telling listeners how far the work is."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    for listener in _listeners.get():
        items = listener.track(items, description, total)
    return items


@contextmanager
def working(description: str) -> Iterator[None]:
    """Show one step of unknown length as in progress."""
    for _ in track(iter([None]), description):
        yield


def warn(message: str) -> None:
    for listener in _listeners.get():
        listener.warn(message)


def note(message: str) -> None:
    """Tell the user something about a result that, unlike a warning, points to no problem."""
    for listener in _listeners.get():
        listener.note(message)


@contextmanager
def _recorded(kind: str) -> Iterator[list[str]]:
    """Collect the distinct messages given inside the block, so that a result can carry them."""
    messages: list[str] = []

    def record(message: str) -> None:
        if message not in messages:
            messages.append(message)

    recorder = Listener()
    setattr(recorder, kind, record)
    with listening(recorder):
        yield messages


recorded_warnings = partial(_recorded, "warn")
recorded_notes = partial(_recorded, "note")


@contextmanager
def silenced(logging: Any) -> Iterator[None]:
    """Turn off the messages and progress bars of a Hugging Face library, given its `logging` module."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def warn_of(problem: str, items: Sequence[str]) -> None:
    """One warning that counts `items` and names the first few, if there are any."""
    if items:
        warn(f"{problem} ({len(items)}): {a_few(items)}.")
