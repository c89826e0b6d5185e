"""How far the forget and retain pictures share their subspaces, by layer (the paper's Figures 2 and 5)."""

from collections.abc import Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.config import EntanglementSettings
from ovdu.data.catalogue import Sample
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import activations, batch_size, batched
from ovdu.evaluation.metrics import Figures
from ovdu.models.devices import SMALLER_MODEL, explaining_memory
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from ovdu.progress import track

FORMAT_VERSION = 1


class LayerOverlap(Figures):
    layer: str
    mean_cosine: float
    """The mean cosine of the principal angles: 1 for the same subspace, and 0 for orthogonal ones."""
    shuffled_mean_cosine: float
    """The same with the two sides drawn at random, which is what domains that do not differ would give."""
    cosines: tuple[float, ...]
    by_retain_domain: dict[str, float | None]
    """The mean cosine with each retain domain alone. None where it has too few pictures."""
    vector_similarity: tuple[tuple[float, ...], ...]
    """|cosine| between the forget side's singular vectors (rows) and the retain side's."""


class Entanglement(Figures):
    """`entanglement.json`. Released versions must keep opening: add fields only with defaults."""

    format_version: int = FORMAT_VERSION
    model: str
    fingerprint: str
    settings: EntanglementSettings
    pictures: dict[str, int]
    """How many were read of each domain."""
    layers: tuple[LayerOverlap, ...]
    warnings: tuple[str, ...]


def top_vectors(rows: Tensor, rank: int, *, centre: bool) -> Tensor:
    """(rank, width): the top right singular vectors of (pictures, width)."""
    rows = rows.double()
    vectors: Tensor = torch.linalg.svd(rows - rows.mean(0) if centre else rows, full_matrices=False).Vh
    return vectors[:rank]


def principal_cosines(first: Tensor, second: Tensor) -> Tensor:
    """The cosines of the principal angles between the spans of two sets of orthonormal rows."""
    cosines: Tensor = torch.linalg.svdvals(first @ second.T)
    return cosines.clamp(max=1)


def measure_layers(
    model: Model, samples: Sequence[Sample], settings: EntanglementSettings
) -> list[LayerOverlap]:
    if not model.readout.has_one_embedding:
        raise OvduError(
            f"Entanglement ends in one embedding, and '{model.name}' {model.readout.manner}. "
            "Use CLIP or SigLIP, or ovdu audit --checks depth."
        )
    width = model.tower.width(model.weights)
    if model.tower.pool.projection:
        width = min(width, len(model.tower.pool.projection.matrix(model.weights)))
    if settings.rank >= width:
        raise OvduError(
            f"--rank {settings.rank} spans all {width} dimensions of a layer, for any pictures. Lower it."
        )
    domains = [sample.domain for sample in samples]
    return [overlap(name, rows, domains, settings) for name, rows in layer_features(model, samples).items()]


def overlap(layer: str, rows: Tensor, domains: Sequence[str], settings: EntanglementSettings) -> LayerOverlap:
    def of(names: Collection[str]) -> Tensor:
        return torch.tensor([domain in names for domain in domains])

    def subspace(chosen: Tensor) -> Tensor:
        return top_vectors(rows[chosen], settings.rank, centre=settings.centre)

    is_forget = of(settings.forget)
    forget, retain = subspace(is_forget), subspace(~is_forget)
    cosines = principal_cosines(forget, retain)
    shuffled = is_forget[torch.randperm(len(rows), generator=torch.Generator().manual_seed(settings.seed))]
    retained = {name: of([name]) for name in dict.fromkeys(domains) if name not in settings.forget}
    return LayerOverlap(
        layer=layer,
        mean_cosine=float(cosines.mean()),
        shuffled_mean_cosine=float(principal_cosines(subspace(shuffled), subspace(~shuffled)).mean()),
        cosines=tuple(cosines.tolist()),
        by_retain_domain={
            name: float(principal_cosines(forget, subspace(own)).mean())
            if own.sum() > settings.rank
            else None
            for name, own in retained.items()
        },
        vector_similarity=tuple(map(tuple, (forget @ retain.T).abs().clamp(max=1).tolist())),
    )


@torch.no_grad()
def layer_features(model: Model, samples: Sequence[Sample]) -> dict[str, Tensor]:
    """For each layer, (pictures, width): the mean of a block's output tokens, or the embedding."""
    cache, tower = shared_cache(), model.tower
    keys = [content_key("layer means", model.keys[tower.pool_depth + 1], sample.sha256) for sample in samples]
    found = {key: entry for key in keys if (entry := cache.get(key))}
    missing = {key: sample for key, sample in zip(keys, samples, strict=True) if key not in found}
    pictures = zip(missing, activations(model, list(missing.values()), PIXELS), strict=True)
    with explaining_memory(SMALLER_MODEL):
        for batch in batched(track(pictures, "Reading every layer", len(missing)), batch_size(model)):
            features = _read_layers(model, Tokens.join([pixels for _, pixels in batch]))
            for place, (key, _) in enumerate(batch):
                found[key] = {layer: rows[place].clone() for layer, rows in features.items()}
                cache.put(key, found[key])
    layers = map(tower.layer_name, tower.layers(0))
    return {layer: torch.stack([found[key][layer] for key in keys]) for layer in layers}


def _read_layers(model: Model, pixels: Tokens) -> dict[str, Tensor]:
    tower, features = model.tower, {}
    own = tower.tokens_per_tile(model.weights)  # learned prompts follow the picture's own tokens
    tokens = model.advance(pixels, PIXELS, 0)
    for depth in range(tower.pool_depth):
        tokens = model.advance(tokens, depth, depth + 1)
        features[tower.layer_name(depth)] = tokens.values[:, :own].mean(1).cpu()
    embeddings = F.normalize(model.forward(tokens, tower.pool_depth).embedding, dim=-1).cpu()
    if not embeddings.isfinite().all():
        raise OvduError(f"'{model.name}' gives non-finite embeddings. Check its weights.")
    return features | {tower.layer_name(tower.pool_depth): embeddings}
