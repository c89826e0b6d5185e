"""`entanglement`: from pictures and a model to the overlap of the domains' subspaces."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ovdu.commands import arguments
from ovdu.commands.arguments import absolute, takes
from ovdu.config import EntanglementSettings
from ovdu.data.catalogue import Catalogue, Sample, warn_of_skipped
from ovdu.data.source import read_catalogue
from ovdu.data.split import choose_forget, draw_test
from ovdu.errors import OvduError
from ovdu.evaluation.audit.entanglement import Entanglement, measure_layers
from ovdu.files import as_json, write_together
from ovdu.progress import recorded_warnings
from ovdu.report.plots import plot_angles, plot_vectors
from ovdu.runs.folder import held, require_writable, writing_to
from ovdu.runs.run import load_model
from ovdu.settings import source_of

_FILES: dict[str, Callable[[Entanglement], str | bytes]] = {
    "principal-angles.svg": plot_angles,
    "singular-vectors.svg": plot_vectors,
    "entanglement.json": as_json,
}


@takes(arguments.Entanglement)
def entanglement(asked: arguments.Entanglement) -> Entanglement:
    """Measure how far the domains `forget` share their subspace with the others, in each layer of `model`."""
    settings = EntanglementSettings.parse(
        {key: getattr(asked, key) for key in EntanglementSettings.model_fields}
    )
    with recorded_warnings() as warnings:
        catalogue = read_catalogue(source_of(asked.source_values(asked.data)), forget=settings.forget)
        settings = settings.replace(forget=choose_forget(catalogue.domains, settings.forget))
        samples = _draw(catalogue, settings)
        folder = None if asked.out is None else absolute(asked.out)
        if folder:
            _require_free(folder)
        loaded = load_model(asked.model, device=asked.device)
        layers = measure_layers(loaded, samples, settings)
    result = Entanglement(
        model=loaded.name,
        fingerprint=loaded.fingerprint,
        settings=settings,
        pictures=Counter(sample.domain for sample in samples),
        layers=tuple(layers),
        warnings=tuple(warnings),
    )
    if folder:
        _save(result, folder)
    return result


def _draw(catalogue: Catalogue, settings: EntanglementSettings) -> list[Sample]:
    """Draw each domain alone, evenly over its classes, so that another `forget` reuses the cache."""
    warn_of_skipped(catalogue.skipped)
    samples: list[Sample] = []
    for domain in catalogue.domains:
        pictures = tuple(picture for picture in catalogue.pictures if picture.domain == domain)
        alone = replace(catalogue, pictures=pictures, skipped=())
        samples += draw_test(alone, per_cell="all", seed=settings.seed, limit=settings.pictures)[0]
    to_forget = sum(sample.domain in settings.forget for sample in samples)
    if min(to_forget, len(samples) - to_forget) <= settings.rank:
        raise OvduError(
            f"Too few pictures: {to_forget} to forget and {len(samples) - to_forget} to retain, and each "
            f"side needs more than --rank ({settings.rank}). Lower that, raise --pictures, or add pictures."
        )
    return samples


def _require_free(folder: Path) -> None:
    with writing_to(folder):
        if taken := [name for name in _FILES if os.path.lexists(folder / name)]:
            raise OvduError(f"{folder} already holds {taken[0]}. Choose another --out, or remove that file.")
    require_writable(folder)


def _save(result: Entanglement, folder: Path) -> None:
    """Write all the files or none, so that the same command can run again after a failure."""
    contents = {folder / name: render(result) for name, render in _FILES.items()}
    with held(folder), writing_to(folder):
        _require_free(folder)
        write_together(contents)
