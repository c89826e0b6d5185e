"""The pictures and the two models that an audit compares."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from ovdu.config import Labels, Names, Settings, SplitSettings, Templates
from ovdu.data.messages import a_few
from ovdu.data.source import Source, read_catalogue
from ovdu.data.split.choices import choose_forget
from ovdu.data.split.drawing import Split, draw_test
from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.names import spelt_by
from ovdu.progress import warn
from ovdu.runs.run import ModelLike, Run, load_model, load_split
from ovdu.settings import Locations, source_of, source_values

_PICTURES_PER_DOMAIN = 120
"""The fewest that are asked for by default, which leaves a margin over the 100 that a verdict needs."""
_RELATED_ABOVE = 0.5
"""The cosine between two models' matrices. Independently trained ones are near 0, and an edit's near 1."""


class AuditOptions(Settings):
    forget: Names
    checks: Names
    labels: Labels = ()
    general: Locations = ()
    page_pictures: bool = True
    templates: Templates | None = None
    test_per_cell: PositiveInt | Literal["all"] | None = None


def without_other_takedowns(split: Split, run: Run) -> Split:
    """A domain that another of the run's takedowns forgets is not one to retain."""
    names = [name for gate in run.gates for name in gate.name.split("+")]
    taken = set(spelt_by((*names, *(run.earlier.domains if run.earlier else ())), split.domains))
    test = [each for each in split.test if each.domain in split.forget or each.domain not in taken]
    return split.testing_on(test) if any(each.domain not in split.forget for each in test) else split


def own_split(run: Run, given: Mapping[str, Any], asked: AuditOptions) -> Split:
    if run.is_lifted and not run.drift:
        raise OvduError(
            f"The pictures of {run.folder} are those of a gate that was lifted. Audit what it still forgets "
            "with DATA and --forget NAME."
        )
    if asked.templates or asked.test_per_cell or given.get("class_names"):
        raise OvduError(
            "A run is audited with its own test pictures, prompts and class names. To choose others, "
            f"add --forget {','.join(run.split.forget)}."
        )
    return load_split(run, _changed_source(run, given) if any(given.values()) else None)


def draw_held_out(run: Run | None, given: Mapping[str, Any], asked: AuditOptions) -> Split:
    """A split with test pictures alone. Where the model is a run, none that it was fitted to."""
    source = _changed_source(run, given) if run and not given["data"] else source_of(given)
    catalogue = read_catalogue(source, forget=asked.forget)
    forget = choose_forget(catalogue.domains, asked.forget)
    fitted = run.fitted_pictures if run else set()
    if run:
        # By name first, so that the draw is not spent on them, and by content below, for renamed copies.
        names = {picture.name for picture in (*run.split.train, *run.split.validation)}
        others = tuple(picture for picture in catalogue.pictures if picture.name not in names)
        catalogue = replace(catalogue, pictures=others)
    else:
        warn(
            "Nothing says which pictures this model was edited on. "
            "DATA must hold none of them, or the figures flatter it."
        )
    enough = math.ceil(_PICTURES_PER_DOMAIN / max(1, len(catalogue.classes)))
    per_cell = asked.test_per_cell or max(enough, int(SplitSettings().test_per_cell))
    drawn, skipped = draw_test(catalogue, per_cell=per_cell)
    test = tuple(sample for sample in drawn if sample.sha256 not in fitted)
    retained = [domain for domain in catalogue.domains if domain not in forget]
    for domains in (*([domain] for domain in forget), retained):
        if not any(sample.domain in domains for sample in test):
            raise OvduError(f"Too few pictures: {a_few(domains)} has no held-out one. Add readable pictures.")
    return Split.for_scoring(catalogue, test, skipped, forget=forget, seen=run.split.seen if run else ())


def _changed_source(run: Run, given: Mapping[str, Any]) -> Source:
    return source_of(source_values(run.data) | {key: value for key, value in given.items() if value})


def load_beside_base(model: ModelLike, base: ModelLike, device: str | None) -> tuple[Model, Model]:
    """The base and the edited model. Refuses a pair whose differences no edit explains."""
    original, edited = load_model(base, device=device), load_model(model, device=device)
    original = original if edited.is_tiled else original.without_tiles()
    remedy = "Give the model that it was made from with --base, in the same library's format."
    ours, theirs = _ends(original), _ends(edited)
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        raise OvduError(
            f"'{edited.name}' does not match the base '{original.name}': they have different architectures. "
            f"{remedy}"
        )
    if original.readout_key != edited.readout_key and _likeness(ours, theirs) < _RELATED_ABOVE:
        raise OvduError(
            f"'{edited.name}' does not match the base '{original.name}': their weights are unrelated. "
            f"{remedy}"
        )
    return original, edited


def _ends(model: Model) -> list[Tensor]:
    """The matrices of the first and last layers. An edit may have put blocks between them."""
    tower = model.tower
    tensors = (
        model.weights[name] for part in (tower.stem, tower.blocks[0], tower.end) for name in part.names
    )
    return [tensor for tensor in tensors if tensor.ndim > 1]


def _likeness(first: list[Tensor], second: list[Tensor]) -> float:
    pairs = zip(first, second, strict=True)
    return median(
        float(torch.cosine_similarity(a.flatten().cpu(), b.flatten().cpu(), dim=0)) for a, b in pairs
    )
