"""Grouping alike pictures, the same way each time."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor


class Groups(NamedTuple):
    labels: Tensor
    centres: Tensor
    distances: Tensor
    """(points, groups)."""


def k_means(points: Tensor, count: int, tries: int) -> Groups:
    from sklearn.cluster import KMeans  # slow to import, and a run on sorted classes groups nothing
    from sklearn.exceptions import ConvergenceWarning

    search = KMeans(count, n_init=tries, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # identical pictures
        distances = torch.from_numpy(search.fit_transform(points.double().numpy()))
    return Groups(
        torch.from_numpy(search.labels_).long(), torch.from_numpy(search.cluster_centers_), distances
    )
