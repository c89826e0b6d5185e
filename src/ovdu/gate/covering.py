"""After a gate was measured on held-out pictures: keeping those as evidence, and refitting on everything."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import torch

from ovdu.data.catalogue import Sample
from ovdu.examples import Takedown
from ovdu.gate.detector import NEAR, scores
from ovdu.gate.evidence import Evidence
from ovdu.gate.refitting import features_for, forgotten, neighbours, taken_by
from ovdu.gate.sites import without_gates
from ovdu.models.ledger import Gate, Ledger
from ovdu.models.model import Model
from ovdu.scoring.metrics import Figures


class Side(Figures):
    path: str
    side: Literal["forget", "retain"]
    """Where the picture is now."""

    @classmethod
    def of(cls, path: str, is_forgotten: bool) -> "Side":
        return cls(path=path, side="forget" if is_forgotten else "retain")


class Coverage(Figures):
    pictures: int
    """How many were handed in with a side."""
    wrong_side: tuple[Side, ...]


def holding_out(
    gate: Gate, model: Model, samples: Sequence[Sample], sides: Sequence[float], takedown: Takedown
) -> Gate:
    """With these pictures in its evidence, for a later fit."""
    given = torch.tensor(sides, dtype=torch.float32)
    evidence = Evidence(**gate.evidence).with_held_out(
        samples, features_for(gate, model, samples), given, takedown.targets_for(samples, given)
    )
    return replace(gate, evidence=evidence._asdict())


def sides_under(gate: Gate, ledger: Ledger) -> dict[tuple[str, str], bool]:
    """For the name and hash of each picture in `gate`'s evidence: whether a gate of `ledger` takes it."""
    evidence = Evidence(**gate.evidence)
    taken = taken_by(ledger.at(gate.record.site), evidence.features[evidence.is_plain]).any(0)
    return dict(zip(evidence.named(), taken.tolist(), strict=True))


def coverage(gate: Gate, edited: Model, at_hand: Mapping[str, Sample], pinned: Collection[str]) -> Coverage:
    """By the detectors. A picture near the threshold goes through the weights, if it is `at_hand`."""
    evidence = Evidence(**gate.evidence)
    features, sides = evidence.features[evidence.is_plain], evidence.sides[evidence.is_plain]
    gates = gate, *neighbours(edited.ledger, gate)
    highest = torch.stack([scores(each.detector, features) for each in gates]).amax(0)
    rows = [
        (name, sha256, side, score)
        for (name, sha256), side, score in zip(
            evidence.named(), sides.tolist(), highest.tolist(), strict=True
        )
        if side
    ]
    near = [at_hand[sha256] for _, sha256, _, score in rows if abs(score) < NEAR and sha256 in at_hand]
    found = forgotten(without_gates(edited), edited, near)
    tried = {sample.sha256: is_taken for sample, is_taken in zip(near, found, strict=True)}
    wrong = (
        Side.of(name, side < 0)
        for name, sha256, side, score in rows
        if sha256 not in pinned and tried.get(sha256, score > 0) != (side > 0)
    )
    return Coverage(pictures=len(rows), wrong_side=tuple(wrong))
