"""Finding near copies: the same picture, encoded again or at another size."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import imagehash
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load, map_pictures

_THUMBNAIL_SIDE = 16
_PERMUTATIONS = 48
_MAX_DISTANCE = 20
"""The limit on the hashes' Hamming distance plus the thumbnails' largest difference in brightness."""
_MAX_COLOUR_DIFFERENCE = 40
"""Colour gets a wider limit than brightness, since JPEG stores it coarsely."""


class _Fingerprint(NamedTuple):
    bits: NDArray[np.bool_]
    thumbnail: NDArray[np.uint8]
    """In YCbCr."""


def copy_groups(samples: Sequence[Sample]) -> list[int]:
    """For each sample, the index of the first one that shows the same picture: its own, if it is no copy.

    Perceptual hashes propose pairs, and thumbnails decide, since a drawing and its outline hash alike.
    """
    prints = map_pictures(_fingerprint, samples, "Looking for copies")
    groups = DisjointSet(range(len(samples)))
    for one, other in _close_pairs(np.array([each.bits for each in prints], dtype=bool).reshape(-1, 64)):
        if not groups.connected(one, other) and _are_copies(prints[one], prints[other]):
            groups.merge(one, other)
    firsts: dict[int, int] = {}
    return [firsts.setdefault(groups[index], index) for index in range(len(samples))]


@lru_cache(2**16)  # the splits of a sweep share most of their pictures
def _fingerprint(sample: Sample) -> _Fingerprint:
    thumbnail = load(sample).resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    bits = imagehash.phash(thumbnail, highfreq_factor=_THUMBNAIL_SIDE // 8).hash
    return _Fingerprint(bits, np.array(thumbnail.convert("YCbCr")))


def _close_pairs(hashes: NDArray[np.bool_]) -> set[tuple[int, int]]:
    """Avoid comparing all pairs: close hashes sort next to each other under some permutation of the bits."""
    generator, pairs = np.random.default_rng(0), set[tuple[int, int]]()
    for _ in range(_PERMUTATIONS):
        keys = np.packbits(hashes.take(generator.permutation(64), axis=1)).view(">u8").astype(np.uint64)
        order = keys.argsort(kind="stable")
        for step in (1, 2):
            ones, others = order[:-step], order[step:]
            close = np.bitwise_count(keys[ones] ^ keys[others]) <= _MAX_DISTANCE // 2
            pairs.update(zip(ones[close].tolist(), others[close].tolist(), strict=True))
    return pairs


def _are_copies(one: _Fingerprint, other: _Fingerprint) -> bool:
    """No pixel may differ much. In a faint picture, the limit is 3 standard deviations of its pixels."""
    differences = np.abs(one.thumbnail.astype(np.int16) - other.thumbnail).max(axis=(0, 1))
    distance = differences[0] + np.count_nonzero(one.bits != other.bits)
    limit = min(_MAX_COLOUR_DIFFERENCE, 3 * one.thumbnail.std(axis=(0, 1)).max())
    return bool(distance <= _MAX_DISTANCE and differences.max() <= limit)
