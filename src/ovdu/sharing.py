"""Sharing work out among processes: as shards, or through a Dask scheduler."""

import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from ovdu.errors import OvduError, import_extra
from ovdu.progress import warn

_one_task_at_a_time = threading.Lock()


def parse_shard(shard: str | None, scheduler: str | None) -> tuple[int, int]:
    """`I/N` as an index from 0, and N. 0/N means N/N, so that job arrays may count from 0 or from 1."""
    if shard is None:
        return 0, 1
    if scheduler:
        raise OvduError("--scheduler and --shard are two ways to share out the work. Give only one.")
    match = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", shard.strip())
    if not match or int(match[1]) > int(match[2]):
        raise OvduError(f"--shard takes I/N with I from 1 to N, as in 2/4, not '{shard}'.")
    index, count = map(int, match.groups())
    return (index - 1) % count, count


@contextmanager
def connected(address: str) -> Iterator[Any]:
    distributed = import_extra("distributed", extra="dask", purpose="--scheduler")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OvduError(
            f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`, and give "
            "the address that it prints."
        ) from error
    with client:
        if not client.nthreads():
            warn("The scheduler has no worker yet, so the work waits. Start one with `dask worker ADDRESS`.")
        try:
            yield client
        except Exception as error:
            if not is_lost(client, error):
                raise
            raise OvduError(
                f"The Dask scheduler at {address} was lost. What was finished is kept: start it again, and "
                "run the same command."
            ) from error


def submit(client: Any, function: Callable[..., Any], *arguments: Any, priority: int = 0) -> Any:
    """A future of the call. A worker takes one at a time, since its threads share a model and a device."""
    return client.submit(_alone, function, *arguments, pure=False, priority=priority)


def _alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with _one_task_at_a_time:
        return function(*arguments)


def is_lost(client: Any, error: Exception) -> bool:
    """Nothing here cancels work, so a cancellation comes from losing the scheduler."""
    return isinstance(error, CancelledError) or client.status != "running"
