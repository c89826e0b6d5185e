"""Groups of similar pictures, which stand in for classes where the data has none."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.scoring.k_means import k_means
from ovdu.scoring.zero_shot import Answers

_MOST_CLUSTERS = 8
_PICTURES_PER_CLUSTER = 20


def even_clusters(embeddings: Tensor) -> Tensor:
    """Each picture's cluster: k-means, with the clusters then filled evenly, nearest pictures first.

    Plain k-means leaves some clusters too small to fit a probe on, and others so large that guessing wins.
    """
    pictures = len(embeddings)
    count = min(max(2, pictures // _PICTURES_PER_CLUSTER), _MOST_CLUSTERS, pictures)
    distances = k_means(embeddings, count, tries=4).distances
    room = [len(range(cluster, pictures, count)) for cluster in range(count)]
    chosen: dict[int, int] = {}
    for pair in distances.flatten().argsort(stable=True).tolist():
        picture, cluster = divmod(pair, count)
        if picture not in chosen and room[cluster]:
            chosen[picture] = cluster
            room[cluster] -= 1
    return torch.tensor([chosen[picture] for picture in range(pictures)])


def nearest_cluster(embeddings: Tensor, members: Tensor, clusters: Tensor, own: Tensor) -> Answers:
    """For new embeddings of `members[own]`, the nearest centre. No picture counts in its own centre."""
    sums = F.one_hot(clusters).T.to(members.dtype) @ members
    similarity = F.normalize(embeddings, dim=-1) @ F.normalize(sums, dim=-1).T
    to_the_others = torch.cosine_similarity(embeddings, (sums[clusters] - members)[own], dim=-1)
    nearest = similarity.scatter(1, clusters[own, None], to_the_others[:, None]).max(1)
    return Answers(nearest.indices, nearest.values)
