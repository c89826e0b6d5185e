"""Progress and warnings. The library prints nothing: it tells whoever listens."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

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
    """One step of unknown length."""
    for _ in track(iter([None]), description):
        yield


def warn(message: str) -> None:
    for listener in _listeners.get():
        listener.warn(message)


def note(message: str) -> None:
    """Something to know of a result that is as it should be."""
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


def warn_of(problem: str, items: Sequence[str]) -> None:
    """One warning that counts `items` and names the first few, if there are any."""
    if items:
        warn(f"{problem} ({len(items)}): {a_few(items)}.")
