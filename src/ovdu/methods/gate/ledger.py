"""A model's gates as data, the ledger, from which every change writes their three blocks anew."""

from dataclasses import dataclass, replace
from typing import Literal, Self, cast

import torch
from torch import Tensor

from ovdu.domain.classifier import Classifier, Styles
from ovdu.errors import OvduError
from ovdu.evaluation.metrics import Figures
from ovdu.methods.gate.circuit import BLOCKS, find_circuit, with_circuit
from ovdu.methods.gate.pins import Pin, pin_units
from ovdu.methods.gate.pooled_classifier import PooledClassifier
from ovdu.methods.gate.residual_stream import ResidualStream
from ovdu.methods.gate.token_classifier import TokenClassifier
from ovdu.methods.gate.token_data import TokenData
from ovdu.models.model import Model
from ovdu.models.parts import Weights

_KEEP_SCORE = -4.0  # a pin to keep must outweigh the highest logit that a token classifier gives
_STEEP_ABOVE = 8  # in lengths of the layer's median row


class GateRecord(Figures):
    """All of a gate that is not tensors."""

    name: str
    date: str
    site: Literal["tokens", "pool"] = "tokens"
    depth: int
    """How many of the tower's blocks come before it."""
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
    """The classifier's cross-validated error rates, before any pin."""


@dataclass(frozen=True)
class Gate:
    record: GateRecord
    classifier: PooledClassifier | TokenClassifier  # a model's gates are all of one kind
    data: TokenData  # the user's pictures: negatives for pins, and data for later joint fits
    pinned: Tensor  # (pins, views, width): their mean tokens
    on_embedding: Classifier | None = None  # the same domain, for use in front of the base model

    @property
    def token_classifier(self) -> TokenClassifier:
        """The classifier, of a gate that is known to have this kind."""
        return cast(TokenClassifier, self.classifier)


@dataclass(frozen=True)
class PoolGate:
    """Earlier releases could write a gate into the pooling head. It can only be kept or lifted."""

    record: GateRecord
    patch: Weights  # what it adds to the head's tensors


@dataclass(frozen=True)
class Circuit:
    """What a model's gates share, and their blocks are written from."""

    depth: int
    stream: ResidualStream
    blank: Tensor
    classifier: TokenClassifier | None  # of all the gates' domains. None for pooled gates, which stay apart


@dataclass(frozen=True)
class Ledger:
    gates: tuple[Gate | PoolGate, ...] = ()
    circuit: Circuit | None = None

    @property
    def records(self) -> tuple[GateRecord, ...]:
        return tuple(gate.record for gate in self.gates)

    @property
    def of_tokens(self) -> list[Gate]:
        """The gates that blank tokens, which is all but those in the pooling head."""
        return [gate for gate in self.gates if isinstance(gate, Gate)]

    @property
    def pooled(self) -> list[PooledClassifier]:
        return [each.classifier for each in self.of_tokens if isinstance(each.classifier, PooledClassifier)]

    @property
    def region_weight(self) -> float:
        """0 where its gates judge only whole pictures."""
        return self.circuit.classifier.region_weight if self.circuit and self.circuit.classifier else 0.0

    @property
    def allows_regions(self) -> bool:
        """A gate in the pooling head comes later, and may not recognise a picture that is partly blank."""
        return not any(isinstance(gate, PoolGate) for gate in self.gates)

    @property
    def blocks(self) -> range:
        """The indices of the blocks that its gates add to the tower."""
        return range(self.circuit.depth, self.circuit.depth + BLOCKS) if self.circuit else range(0)

    def with_gate(self, new: Gate) -> Self:
        """`new` replaces the gate of its name, or else comes last."""
        return replace(self, gates=tuple({gate.record.name: gate for gate in (*self.gates, new)}.values()))

    def scorers(self, circuit: Circuit) -> list[TokenClassifier]:
        """The token classifier, if there is one, and the pins' units.

        A pin is fitted on the data of the gates that existed when it was set, so a later gate does not change
        it. Later pins of the other side do, since they could not otherwise hold beside it.
        """
        scorers, gates = [circuit.classifier] if circuit.classifier else [], self.of_tokens
        pins = [pin for gate in gates for pin in gate.record.pins]
        known = [
            tuple(index for index, each in enumerate(gates) if index <= own or each.record.name in pin.beside)
            for own, gate in enumerate(gates)
            for pin in gate.record.pins
        ]
        for indices in dict.fromkeys(known):
            pinned, given = torch.cat([gate.pinned for gate in gates]), [gates[each].data for each in indices]
            keep_score = -1.0 - len(given) if self.pooled else _KEEP_SCORE  # a pooled gate scores 1 at most
            units = pin_units(pins, pinned, given, circuit.stream, keep_score)
            scorers.append(units[[each == indices for each in known]])
        return scorers


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GatedModel(Model):
    ledger: Ledger
    ungated: Model

    @property
    def gates(self) -> tuple[GateRecord, ...]:
        return self.ledger.records

    @property
    def added_blocks(self) -> range:
        return self.ledger.blocks

    @property
    def blanks_regions(self) -> bool:
        return bool(self.ledger.region_weight)

    def without_gates(self) -> Model:
        return self.ungated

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
    edited = base = ungated(model)
    for gate in ledger.gates:
        if isinstance(gate, PoolGate):
            patched = {name: edited.weights[name].cpu() + each.cpu() for name, each in gate.patch.items()}
            edited = edited.with_weights(patched)
    if circuit := ledger.circuit:
        scorers = ledger.scorers(circuit)
        edited = with_circuit(edited, circuit.depth, circuit.stream, ledger.pooled, scorers, circuit.blank)
    return GatedModel.of(edited, ledger, base) if ledger.gates else base


def holds_gate(model: Model) -> bool:
    """Whether the weights alone show a gate, as in an export that was copied away from its run.

    Earlier releases wrote a gate into the tower's own MLPs, as steep neurons that read one direction.
    Training makes a steep neuron now and then, but never the same one twice.
    """
    for mlp in model.tower.mlps().values():
        rows = mlp.up.matrix(model.weights)
        lengths = rows.norm(dim=1)
        steep = rows[lengths > _STEEP_ABOVE * lengths.median()].cpu()
        if len(steep) > 1 and len(steep.unique(dim=0)) < len(steep):
            return True
    return bool(find_circuit(model))


def require_no_gate(model: Model) -> None:
    """A gate without its ledger cannot be written anew, and two sets of blocks would spoil each other."""
    if holds_gate(model):
        raise OvduError(
            f"'{model.name}' is an export that already holds a gate, and a takedown continues from the run "
            "folder that made it. Give that as --model or, if it is gone, gate the original model again."
        )
