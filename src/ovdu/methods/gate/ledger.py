"""A model's gates as data, from which their blocks are written anew at each change."""

from dataclasses import dataclass, replace
from typing import Literal, Self, cast

import torch
from torch import Tensor

from ovdu.domain.classifier import Classifier, Styles
from ovdu.evaluation.metrics import Figures
from ovdu.methods.gate.circuit import BLOCKS, with_circuit
from ovdu.methods.gate.circuit.stream import Stream
from ovdu.methods.gate.detector import Detector
from ovdu.methods.gate.material import Material
from ovdu.methods.gate.pins import Pin, pin_voter
from ovdu.methods.gate.pooled import PooledClassifier
from ovdu.models.model import Model
from ovdu.models.parts import Weights


class GateRecord(Figures):
    """All of a gate that is not tensors."""

    name: str
    date: str
    site: Literal["tokens", "pool"] = "tokens"
    depth: int
    """Of the tokens that its classifier reads."""
    describe: tuple[str, ...] = ()
    unlike: tuple[str, ...] = ()
    say: str | None = None
    """What a generative model answers."""
    pins: tuple[Pin, ...] = ()
    covers_all: bool = False
    """Whether it was fitted on every picture of its run, so that none is held out."""
    takes_kinds: tuple[str, ...] = ()
    """The kinds of built-in picture that belong to its domain."""
    styles: Styles | None = None
    false_alarm_percent: float
    figures: dict[str, float]
    """The classifier's own, by cross-validation, before any pin."""


@dataclass(frozen=True)
class Gate:
    record: GateRecord
    classifier: PooledClassifier | Detector
    """Of its own domain: of whole pictures, or of tokens. A model's gates are all of one kind."""
    material: Material
    """The user's pictures. Pins are turned away from them, and token classifiers fitted on them again."""
    pinned: Tensor
    """(pins, views, width): the mean normalised token of each."""
    on_embedding: Classifier | None = None
    """The same domain, for use in front of the base model."""

    @property
    def detector(self) -> Detector:
        """The classifier, of a gate that is known to judge tokens."""
        return cast(Detector, self.classifier)


@dataclass(frozen=True)
class PoolGate:
    """Earlier releases could write a gate into the pooling head. It can only be kept or lifted."""

    record: GateRecord
    patch: Weights
    """What it adds to the head's tensors."""


@dataclass(frozen=True)
class Wiring:
    """What the circuit is written from."""

    depth: int
    stream: Stream
    blank: Tensor
    detector: Detector | None
    """One token classifier of all the gates' domains. Pooled classifiers vote each for itself."""


@dataclass(frozen=True)
class Ledger:
    gates: tuple[Gate | PoolGate, ...] = ()
    wiring: Wiring | None = None

    @property
    def records(self) -> tuple[GateRecord, ...]:
        return tuple(gate.record for gate in self.gates)

    @property
    def of_tokens(self) -> list[Gate]:
        return [gate for gate in self.gates if isinstance(gate, Gate)]

    @property
    def pooled(self) -> list[PooledClassifier]:
        return [each.classifier for each in self.of_tokens if isinstance(each.classifier, PooledClassifier)]

    @property
    def region_weight(self) -> float:
        """0 where its gates judge whole pictures."""
        return self.wiring.detector.locality if self.wiring and self.wiring.detector else 0.0

    @property
    def allows_regions(self) -> bool:
        """A gate in the pool reads after the blocks, and may not know a picture of which a part is blank."""
        return not any(isinstance(gate, PoolGate) for gate in self.gates)

    @property
    def blocks(self) -> range:
        """Those that its gates add to the tower."""
        return range(self.wiring.depth, self.wiring.depth + BLOCKS) if self.wiring else range(0)

    def with_gate(self, new: Gate) -> Self:
        """In the place of the one of that name, or else last."""
        return replace(self, gates=tuple({gate.record.name: gate for gate in (*self.gates, new)}.values()))

    def voters(self, wiring: Wiring) -> list[Detector]:
        """A pin is fitted beside the gates that stood when it was set, so a later gate does not change it.

        Later pins do: it is turned away from those of the other side, or they could not hold beside it.
        """
        voters, gates = [wiring.detector] if wiring.detector else [], self.of_tokens
        pins = [pin for gate in gates for pin in gate.record.pins]
        known = [
            tuple(place for place, each in enumerate(gates) if place <= own or each.record.name in pin.beside)
            for own, gate in enumerate(gates)
            for pin in gate.record.pins
        ]
        for places in dict.fromkeys(known):
            pinned, given = (
                torch.cat([gate.pinned for gate in gates]),
                [gates[each].material for each in places],
            )
            voter = pin_voter(pins, pinned, given, wiring.stream, pooled=bool(self.pooled))
            voters.append(voter[[each == places for each in known]])
        return voters


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GatedModel(Model):
    ledger: Ledger
    ungated: Model

    @classmethod
    def of(cls, edited: Model, ledger: Ledger, ungated: Model) -> Self:
        parts = edited.library, edited.tower, edited.readout, edited.weights, edited.digests
        return cls(edited.name, edited.revision, *parts, ledger=ledger, ungated=ungated)


def ledger_of(model: Model) -> Ledger:
    return model.ledger if isinstance(model, GatedModel) else Ledger()


def ungated(model: Model) -> Model:
    return model.ungated if isinstance(model, GatedModel) else model


def with_gates(model: Model, ledger: Ledger) -> Model:
    """`model` with the gates of `ledger` in place of its own."""
    edited = bare = ungated(model)
    for gate in ledger.gates:
        if isinstance(gate, PoolGate):
            patch = gate.patch.items()
            edited = edited.with_weights(
                {name: edited.weights[name].cpu() + each.cpu() for name, each in patch}
            )
    if wiring := ledger.wiring:
        edited = with_circuit(
            edited, wiring.depth, wiring.stream, ledger.pooled, ledger.voters(wiring), wiring.blank
        )
    return GatedModel.of(edited, ledger, bare) if ledger.gates else bare
