"""`distil` as a method: label the pictures, train the units, and write them into the tower's MLPs."""

from collections.abc import Collection, Iterable
from itertools import compress, zip_longest
from random import Random

import torch
from torch import Tensor

from ovdu.cache import content_key
from ovdu.data.builtin import fitting_groups
from ovdu.data.catalogue import Sample
from ovdu.domain.defining import domain_of, kinds_taken
from ovdu.evaluation.embedding import embed
from ovdu.examples import Examples
from ovdu.methods.distil.pairs import SHARES, Activations, all_painted, grey_picture, make_pairs, record
from ovdu.methods.distil.settings import MEMORY_REMEDY, DistilSettings
from ovdu.methods.distil.training import GAIN, Units, some_retained, train_units
from ovdu.models.devices import explaining_memory
from ovdu.models.edit import Edit
from ovdu.models.generative.readout import LanguageReadout
from ovdu.models.model import Model
from ovdu.models.parts import Mlp, Weights
from ovdu.progress import note

_LARGEST_OUTPUT = 2.0**13
"""The gain is lowered until no training token gets a larger entry. fp16 holds eight times as much."""
_SHARPNESS = 128
"""The units are trained as ReLUs, and gelu(128 x) / 128 is within 0.002 of relu(x). It also keeps the output
weights small, so that they do not coarsen the rounding of their neighbours in a quantised model."""


@explaining_memory(MEMORY_REMEDY)
def distil(model: Model, train: Examples, validation: Examples, settings: DistilSettings) -> Edit:
    settings, blocks, rng = settings.for_model(model), settings.trained_blocks(model), Random(train.seed)
    domain = domain_of(model, blocks.start, train, settings.takes_kinds, restyles=False)
    kinds = kinds_taken(domain, settings.takes_kinds)
    forget, retain, built_in = _sides(train, kinds, rng)
    count = settings.pictures or 0

    pairs = make_pairs(forget, retain, built_in, count, rng, tiles=model.can_tile)
    if unused := len({*forget, *retain} - {pair.picture for pair in pairs}):
        given = len(forget) + len(retain)
        note(f"Training shows {given - unused} of the {given} pictures whole. Raise pictures to use more.")

    classifier = grey = None
    if domain and model.readout.has_one_embedding:
        sides = forget, retain, built_in[: round(SHARES["built-in"] * count)]
        positives, *negatives = (embed(model, side, through=blocks.start) for side in sides)
        classifier = domain.fit(positives, positives, negatives[0], negatives[1], false_alarm_percent=1)
        # The built-in pictures that the classifier takes for the domain add subjects that the user's lack.
        if alike := [each for group in fitting_groups() for each in group if each.domain in kinds]:
            is_inside = classifier.logits(embed(model, alike, through=blocks.start)) > 0
            pairs += map(all_painted, compress(alike, is_inside))
        grey = embed(model, [grey_picture()]).to(model.device)

    data = record(model, pairs, blocks)
    hashes = [(pair.picture.sha256, pair.redacted.sha256) for pair in pairs]
    key = content_key("distil", settings.version, settings.model_dump(), model.keys, hashes, train.seed)
    units, curves = train_units(model, data, grey, settings, train.seed, key)
    units.bias.data += settings.margin
    return Edit(
        written(model, blocks, units, some_retained(data), _gain(model, units, data)),
        diagnostics={"curves": curves, "blocks": list(blocks)},
        styles=domain.styles if domain else None,
        takes_kinds=kinds,
        classifier=classifier,
    )


def _sides(
    train: Examples, kinds: Collection[str], rng: Random
) -> tuple[list[Sample], list[Sample], list[Sample]]:
    """The pictures to forget, those to retain, and the built-in ones that are not of the domain's `kinds`.

    Only the start of a long list is trained on. So each is shuffled, with a reviewer's corrections first, and
    the pictures of `--keep` take turns with the other retained ones.
    """
    corrected = {sample for side in train.takedown.corrected for sample in side}

    def shuffled(samples: Iterable[Sample]) -> list[Sample]:
        listed = list(samples)
        return sorted(rng.sample(listed, len(listed)), key=lambda sample: sample not in corrected)

    forget = shuffled(compress(train.samples, train.is_forget))
    turns = zip_longest(shuffled(compress(train.samples, ~train.is_forget)), shuffled(train.keep))
    retain = [sample for turn in turns for sample in turn if sample]
    built_in = shuffled(each for group in fitting_groups() for each in group if each.domain not in kinds)
    return forget, retain, built_in


@torch.no_grad()
def _gain(model: Model, units: Units, data: Activations) -> float:
    # LLaVA's connector reads the tokens without a layer norm, and must get them at about their usual size.
    if isinstance(model.readout, LanguageReadout) and not model.readout.tap.is_normed:
        return 1
    chunks = (each.to(model.device).float() for each in data.inputs.split(16))
    largest = max(float(units(each, each.new_zeros(()))[1].abs().max()) for each in chunks)
    return _LARGEST_OUTPUT / max(largest, _LARGEST_OUTPUT / GAIN)


@torch.no_grad()
def written(
    model: Model, blocks: range, units: Units, retained: Activations, gain: float
) -> dict[str, Tensor]:
    """The tensors of the trained MLPs, in which the new units take the places of the least useful ones."""
    inputs, tensors = retained.inputs.flatten(0, 1).to(model.device), dict[str, Tensor]()
    for place, (up, bias, down) in enumerate(zip(*units.plain(), strict=True)):
        mlp = model.tower.blocks[blocks[place]].mlp
        own = {name: model.weights[name].clone() for name in (*mlp.up.names, *mlp.down.names)}
        hidden = mlp.activation(mlp.up(own, inputs[:, place].float()))
        spare = _least_useful(mlp, own, hidden, len(up))
        # The mean output of the units that go moves to the bias, so only its variation is lost.
        mlp.down.bias_in(own).add_(mlp.down.matrix(own)[:, spare] @ hidden[:, spare].mean(0))
        mlp.up.matrix(own)[spare] = _SHARPNESS * up
        mlp.up.bias_in(own)[spare] = _SHARPNESS * bias
        mlp.down.matrix(own)[:, spare] = gain * down.T / _SHARPNESS
        tensors |= own
    return tensors


def _least_useful(mlp: Mlp, weights: Weights, hidden: Tensor, count: int) -> Tensor:
    """The units whose output varies least over retained tokens, among the half with the smaller weights.

    The units of an earlier run are silent on retained tokens too. Their large weights keep them safe.
    """
    up, down = mlp.up.matrix(weights).norm(dim=1), mlp.down.matrix(weights).norm(dim=0)
    small = (up * down).argsort()[: len(up) // 2]
    least: Tensor = small[(hidden.std(0) * down)[small].argsort()[:count]]
    return least
