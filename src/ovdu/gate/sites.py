"""The two places for a gate, and writing a ledger's gates into a model's weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.gate import circuit, zigzags
from ovdu.gate.null import null_direction, null_token
from ovdu.gate.settings import GateSettings
from ovdu.gate.traces import gate_neurons, gated_depths
from ovdu.models.edit import Edit
from ovdu.models.ledger import LEDGER, Gate, Ledger, SiteName
from ovdu.models.model import Model
from ovdu.models.parts import Weights
from ovdu.models.tokens import Tokens

_CANDIDATES = 3
_POOL_GATES = 3
"""Each may take a quarter of the pool's neurons."""


class Site(Protocol):
    def capacity(self, model: Model) -> int: ...

    def depths(self, model: Model) -> Sequence[int]:
        """Those that a new gate may read, in order. Refuses a model that cannot hold one."""

    def features(self, model: Model, depth: int, tokens: Tokens) -> Tensor:
        """(tiles, width): what a detector reads."""

    def blurs(self, model: Model, ledger: Ledger, depth: int, tokens: Tokens) -> Tensor:
        """(tiles, places): how far the score that the weights act on lies over the detector's."""

    def null(self, model: Model, settings: GateSettings) -> tuple[Tensor, float | None]:
        """What a gated picture turns into, and the most that its length may be."""

    def make_room(
        self,
        model: Model,
        depth: int,
        retained: Tokens,
        features: Tensor,
        null: tuple[Tensor, float | None],
        settings: GateSettings,
    ) -> tuple[Ledger, Weights]:
        """The model's ledger with room for one more gate, and that gate's payload."""

    def write(self, model: Model, ledger: Ledger, gates: Sequence[Gate]) -> Weights:
        """`model` has no gate of the ledger's."""

    def armed(self, gate: Gate, features: Tensor) -> Gate:
        """With the payload that its detector needs, which was fitted on `features`."""


class _Tokens:
    def capacity(self, model: Model) -> int:
        return circuit.capacity(model)

    def depths(self, model: Model) -> Sequence[int]:
        tower, instead = model.tower, "Use a larger model" if model.talks else "Use --set site=pool"
        if earlier := model.ledger.at("tokens"):
            return [earlier[0].record.depth]
        last = min(model.readout.depth(tower), tower.block_count - 1) - circuit.BLOCKS
        if last < 0:
            raise OvduError(
                f"The tower of '{model.name}' is too shallow for a token gate, which takes {circuit.BLOCKS} "
                f"blocks before the last, where it has {last + circuit.BLOCKS}. {instead}."
            )
        width, neurons = tower.width(model.weights), len(tower.blocks[0].mlp.up.matrix(model.weights))
        if (
            width < circuit.NARROWEST
            or neurons < circuit.FEWEST_NEURONS
            or tower.blocks[0].attention.heads < 2
        ):
            raise OvduError(
                f"The tower of '{model.name}' is too narrow for a token gate, which takes a width of "
                f"{circuit.NARROWEST}, {circuit.FEWEST_NEURONS} neurons and 2 heads a block. {instead}."
            )
        if any(depth < tower.pool_depth for depth in gated_depths(model)):
            raise OvduError(
                f"'{model.name}' holds a token gate but not its {LEDGER}, without which a new one would "
                "disturb it. Give its run folder as --model, or put that file back."
            )
        stride = math.ceil(tower.block_count / 12)
        return range(last, -1, -stride)[:_CANDIDATES][::-1]

    def features(self, model: Model, depth: int, tokens: Tokens) -> Tensor:
        return tokens.holding(model.tower.blocks[depth].norm(model.weights, tokens.values)).mean()

    def blurs(self, model: Model, ledger: Ledger, depth: int, tokens: Tokens) -> Tensor:
        wired = model.with_weights(ledger.wiring).weights
        return circuit.blurs(model.tower.blocks[depth], wired, circuit.Layout(**ledger.layout), tokens)

    def null(self, model: Model, settings: GateSettings) -> tuple[Tensor, float | None]:
        return (torch.empty(0), None) if model.ledger.wiring else null_token(model, settings.words(model))

    def make_room(
        self,
        model: Model,
        depth: int,
        retained: Tokens,
        features: Tensor,
        null: tuple[Tensor, float | None],
        settings: GateSettings,
    ) -> tuple[Ledger, Weights]:
        if model.ledger.wiring:
            free = set(range(self.capacity(model))) - {gate.place for gate in model.ledger.at("tokens")}
            return model.ledger, {"place": torch.tensor(min(free))}
        wiring, layout = circuit.wire(model, depth, retained.values, *null)
        return replace(model.ledger, wiring=wiring, layout=layout._asdict()), {}

    def write(self, model: Model, ledger: Ledger, gates: Sequence[Gate]) -> Weights:
        block = model.tower.blocks[gates[0].record.depth]
        detectors = {gate.place: gate.detector for gate in gates}
        wired, layout = {**model.weights, **ledger.wiring}, circuit.Layout(**ledger.layout)
        return {
            **ledger.wiring,
            **circuit.as_stored(circuit.write_detectors(block, wired, layout, detectors), model),
        }

    def armed(self, gate: Gate, features: Tensor) -> Gate:
        return gate


class _Pool:
    def capacity(self, model: Model) -> int:
        return _POOL_GATES

    def depths(self, model: Model) -> Sequence[int]:
        if model.talks:
            raise OvduError(
                f"site=pool leaves the patch tokens as they are, and those are what '{model.name}' reads. "
                "Use --set site=tokens."
            )
        mlp = model.tower.pool.mlp
        if 4 * len(gate_neurons(mlp, model.weights)) > _POOL_GATES * len(mlp.up.matrix(model.weights)) - 4:
            raise OvduError(f"Earlier gates fill the pool of '{model.name}'. Use --set site=tokens.")
        return [model.tower.pool_depth]

    def features(self, model: Model, depth: int, tokens: Tokens) -> Tensor:
        return model.tower.pool.mlp.norm(model.weights, model.tower.pool.gather(model.weights, tokens))

    def blurs(self, model: Model, ledger: Ledger, depth: int, tokens: Tokens) -> Tensor:
        return torch.zeros(len(tokens.values), 1)

    def null(self, model: Model, settings: GateSettings) -> tuple[Tensor, float | None]:
        return null_direction(model), None

    def make_room(
        self,
        model: Model,
        depth: int,
        retained: Tokens,
        features: Tensor,
        null: tuple[Tensor, float | None],
        settings: GateSettings,
    ) -> tuple[Ledger, Weights]:
        gathered = model.tower.pool.gather(model.weights, retained)
        return model.ledger, zigzags.make_room(model, gathered, features, null[0], settings.min_cosine)

    def write(self, model: Model, ledger: Ledger, gates: Sequence[Gate]) -> Weights:
        return zigzags.write(model, [gate.payload for gate in gates])

    def armed(self, gate: Gate, features: Tensor) -> Gate:
        return replace(gate, payload=zigzags.armed(gate.payload, gate.detector, features))


SITES: dict[SiteName, Site] = {"tokens": _Tokens(), "pool": _Pool()}


def without_gates(model: Model) -> Model:
    return replace(model.with_weights(model.ledger.original), ledger=Ledger())


def rebuilt(model: Model, ledger: Ledger) -> Edit:
    """The edit that gives `model` the gates of `ledger` in place of its own."""
    bare, written = without_gates(model), dict[str, Tensor]()
    for name, site in SITES.items():
        if gates := ledger.at(name):
            written |= site.write(bare, ledger, gates)
    if not ledger.at("tokens"):
        ledger = replace(ledger, wiring={}, layout={})
    original = {name: bare.weights[name] for name in written}
    return Edit({**model.ledger.original, **written}, ledger=replace(ledger, original=original))
