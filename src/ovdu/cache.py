"""A content-addressed disk cache of tensors, which all processes share. It evicts the least recently used."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import platformdirs
import safetensors.torch
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.files import staged
from ovdu.progress import warn

_DEFAULT_GIGABYTES = 10
_SLACK = 0.1
"""The share of the size limit that may be written before the folder is scanned for eviction again."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


@dataclass(frozen=True)
class Usage:
    folder: str | None
    entries: int
    bytes: int
    limit_bytes: int


class Cache:
    """An entry is a checksum and then safetensors bytes. With no `folder`, nothing is kept."""

    def __init__(self, folder: Path | None, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._bytes_since_eviction = math.inf
        self._has_warned = False

    def get(self, key: str) -> dict[str, Tensor] | None:
        """The entry, unless it is missing or damaged."""
        if self._folder is None:
            return None
        path = _entry_path(self._folder, key)
        try:
            with path.open("rb") as file:
                checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, payload):
            return None
        with contextlib.suppress(OSError):  # evicted meanwhile, or a read-only cache
            os.utime(path)
        return safetensors.torch.load(payload)

    def put(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        if self._folder is None or sum(tensor.nbytes for tensor in tensors.values()) > self._limit_bytes:
            return
        payload = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
        try:
            # There is no need to wait for the disk, since the checksum detects a damaged entry.
            with staged(_entry_path(self._folder, key), durable=False) as path, path.open("wb") as file:
                file.writelines((_checksum(key, payload), payload))
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"Cannot write to the cache at {self._folder} ({error.strerror}). OVDU_CACHE moves it.")
        self._bytes_since_eviction += len(payload)
        if self._bytes_since_eviction > _SLACK * self._limit_bytes:
            self._bytes_since_eviction = 0
            self._evict_down_to((1 - _SLACK) * self._limit_bytes)

    def has_room_for(self, size: int) -> bool:
        """A data set that fills the cache would evict all else, and its own start, before it is reused."""
        return self._folder is not None and 2 * size <= self._limit_bytes

    def remember(self, key: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        tensors = self.get(key)
        if tensors is None:
            tensors = compute()
            self.put(key, tensors)
        return tensors

    def usage(self) -> Usage:
        sizes = [size for _, size, _ in self._entries()]
        return Usage(str(self._folder) if self._folder else None, len(sizes), sum(sizes), self._limit_bytes)

    def clear(self) -> None:
        self._evict_down_to(-1)

    def _evict_down_to(self, allowed_bytes: float) -> None:
        kept = 0
        for _, size, path in sorted(self._entries(), reverse=True):
            kept += size
            if kept > allowed_bytes:
                with contextlib.suppress(OSError):
                    Path(path).unlink()

    def _entries(self) -> Iterator[tuple[int, int, str]]:
        """The last use, size and path of each entry."""
        # Matching the suffix finds partial entries too, and never a user's own files.
        for path in self._folder.glob("??/*.ovdu-cache*") if self._folder else ():
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                yield status.st_mtime_ns, status.st_size, str(path)


def _entry_path(folder: Path, key: str) -> Path:
    return folder / key[:2] / f"{key}.ovdu-cache"


def _checksum(key: str, payload: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(payload)
    return digest.digest()


def shared_cache() -> Cache:
    """The cache that `OVDU_CACHE` (a folder, or `off`) and `OVDU_CACHE_GB` describe."""
    return _cache_for(
        os.environ.get("OVDU_CACHE") or platformdirs.user_cache_dir("ovdu"),
        os.environ.get("OVDU_CACHE_GB") or str(_DEFAULT_GIGABYTES),
    )


@cache
def _cache_for(location: str, gigabytes: str) -> Cache:
    try:
        limit_bytes = int(float(gigabytes) * 1e9)
    except (ValueError, OverflowError):
        limit_bytes = 0
    if limit_bytes <= 0:
        raise OvduError(f"OVDU_CACHE_GB is '{gigabytes}'. Give a positive number, or set OVDU_CACHE=off.")
    return Cache(None if location.lower() == "off" else Path(location).expanduser(), limit_bytes)


def cache_usage(*, clear: bool = False) -> Usage:
    """Where the cache is and how full, after emptying it if asked."""
    if clear:
        shared_cache().clear()
    return shared_cache().usage()
