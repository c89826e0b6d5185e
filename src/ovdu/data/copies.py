"""Near copies: the same picture, encoded again or at another size."""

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

_SIDE = 16
_ORDERS = 48
_MOST_APART = 20
"""Bits of the hash, plus levels of brightness at the spot that differs most."""
_MOST_COLOUR_APART = 40
"""Wider, since JPEG keeps colour coarsely."""
_MOST_CONTRASTS_APART = 3
_REMEMBERED = 2**16


class _Fingerprint(NamedTuple):
    bits: NDArray[np.bool_]
    thumbnail: NDArray[np.uint8]
    """Brightness, then two channels of colour."""


def copy_groups(samples: Sequence[Sample]) -> list[int]:
    """For each sample, the index of the first one that shows the same picture: its own, if it is no copy.

    Perceptual hashes propose the pairs, and the pixels decide: a hash cannot tell a drawing from its outline.
    """
    prints = map_pictures(_fingerprint, samples, "Looking for copies")
    groups = DisjointSet(range(len(samples)))
    for one, other in _close_pairs(np.array([each.bits for each in prints], dtype=bool).reshape(-1, 64)):
        if not groups.connected(one, other) and _are_copies(prints[one], prints[other]):
            groups.merge(one, other)
    firsts: dict[int, int] = {}
    return [firsts.setdefault(groups[index], index) for index in range(len(samples))]


@lru_cache(_REMEMBERED)  # the splits of a sweep share most of their pictures
def _fingerprint(sample: Sample) -> _Fingerprint:
    thumbnail = load(sample).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    bits = imagehash.phash(thumbnail, highfreq_factor=_SIDE // 8).hash
    return _Fingerprint(bits, np.array(thumbnail.convert("YCbCr")))


def _close_pairs(hashes: NDArray[np.bool_]) -> set[tuple[int, int]]:
    """Close hashes become neighbours when sorted by some order of their bits, so no more pairs are tried."""
    generator, pairs = np.random.default_rng(0), set[tuple[int, int]]()
    for _ in range(_ORDERS):
        keys = np.packbits(hashes.take(generator.permutation(64), axis=1)).view(">u8").astype(np.uint64)
        order = keys.argsort(kind="stable")
        for step in (1, 2):
            ones, others = order[:-step], order[step:]
            close = np.bitwise_count(keys[ones] ^ keys[others]) <= _MOST_APART // 2
            pairs.update(zip(ones[close].tolist(), others[close].tolist(), strict=True))
    return pairs


def _are_copies(one: _Fingerprint, other: _Fingerprint) -> bool:
    """No spot differs by much: the less, the further apart the hashes are, and the fainter the picture."""
    apart = np.abs(one.thumbnail.astype(np.int16) - other.thumbnail).max(axis=(0, 1))
    return bool(
        apart[0] + np.count_nonzero(one.bits != other.bits) <= _MOST_APART
        and apart.max()
        <= min(_MOST_COLOUR_APART, _MOST_CONTRASTS_APART * one.thumbnail.std(axis=(0, 1)).max())
    )
