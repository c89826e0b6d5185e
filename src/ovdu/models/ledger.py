"""A model's gates as data, from which their weights are written anew at each change, and its file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import safetensors.torch
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.files import require_known_version, write_atomically
from ovdu.models.differences import differences, prefixed, restored, under
from ovdu.models.parts import Weights

FORMAT_VERSION = 1
LEDGER = "ovdu.ledger"
"""It is a safetensors file. Under that suffix, some servers would load it as weights."""

SiteName = Literal["tokens", "pool"]


class Pin(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    sha256: str
    forget: bool


class GateRecord(BaseModel):
    """All of a gate that is not tensors."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    name: str
    date: str
    site: SiteName
    depth: int
    """Of the tokens that its detector reads."""
    describe: tuple[str, ...] = ()
    unlike: tuple[str, ...] = ()
    say: str | None = None
    """What a generative model answers."""
    pins: tuple[Pin, ...] = ()
    covers_all: bool = False
    """Whether it was refitted on all of its pictures, the held-out ones too."""
    false_alarm_percent: float
    figures: dict[str, float]
    """The detector's, by cross-validation, before any pin."""


@dataclass(frozen=True)
class Gate:
    record: GateRecord
    detector: Tensor
    """A direction and, last, an offset. The gate fires above 0, and retained pictures score −1 on average."""
    pinned: Tensor
    """(pins, views, width): the features of each pin."""
    blurs: Tensor
    """(pins, views, places): what each pin's own tokens add to the score of a gate in each place."""
    payload: Weights = field(default_factory=dict)
    """What its site needs to write it."""
    evidence: Weights = field(default_factory=dict)
    """What it was fitted on. That tells what the pictures show, so it never leaves the run folder."""

    @property
    def place(self) -> int:
        """In the wiring. A gate keeps it, since each place blurs a score in its own way."""
        return int(self.payload.get("place", 0))


@dataclass(frozen=True)
class Ledger:
    gates: tuple[Gate, ...] = ()
    original: Weights = field(default_factory=dict)
    """The tensors that gates have changed, as they were before any."""
    wiring: Weights = field(default_factory=dict)
    """The same, with all that token gates share written in, and no detector."""
    layout: Weights = field(default_factory=dict)
    """Where in the wiring a detector goes."""

    @property
    def records(self) -> tuple[GateRecord, ...]:
        return tuple(gate.record for gate in self.gates)

    def at(self, site: SiteName) -> list[Gate]:
        return [gate for gate in self.gates if gate.record.site == site]

    def with_gate(self, new: Gate) -> Self:
        """In the place of the one of that name, or else last."""
        by_name = {gate.record.name: gate for gate in (*self.gates, new)}
        return replace(self, gates=tuple(by_name.values()))

    def without_evidence(self) -> Self:
        """For a file that is passed on, which names no picture either."""

        def bare(gate: Gate) -> Gate:
            pins = tuple(pin.model_copy(update={"name": pin.sha256[:12]}) for pin in gate.record.pins)
            return replace(gate, record=gate.record.model_copy(update={"pins": pins}), evidence={})

        return replace(self, gates=tuple(map(bare, self.gates)))


_RECORDS = TypeAdapter(tuple[GateRecord, ...])


def write_ledger(path: Path, ledger: Ledger, weights: Weights, key: str) -> None:
    """`weights` are those that hold the gates, and `key` identifies them."""
    stored = prefixed("layout", ledger.layout)
    for part in ("original", "wiring"):
        on_device = {name: each.to(weights[name].device) for name, each in getattr(ledger, part).items()}
        stored |= prefixed(part, differences(on_device, weights))
    for number, gate in enumerate(ledger.gates):
        own = {"detector": gate.detector, "pinned": gate.pinned, "blurs": gate.blurs}
        own |= prefixed("payload", gate.payload) | prefixed("evidence", gate.evidence)
        stored |= prefixed(f"gate {number}", own)
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "tower": key,
        "gates": _RECORDS.dump_json(ledger.records).decode(),
    }
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in stored.items()}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read_ledger(path: Path, weights: Weights, key: str) -> Ledger | None:
    """None where the file belongs to other weights."""
    try:
        with safe_open(path, "pt") as file:
            metadata: Mapping[str, str] = file.metadata() or {}
        require_known_version(path, metadata.get("format_version"), FORMAT_VERSION)
        if metadata["tower"] != key:
            return None
        stored = safetensors.torch.load(path.read_bytes())
        gates = []
        for number, record in enumerate(_RECORDS.validate_json(metadata["gates"])):
            own = under(f"gate {number}", stored)
            tensors = own["detector"], own["pinned"], own["blurs"]
            gates.append(Gate(record, *tensors, under("payload", own), under("evidence", own)))
        original, wiring = (restored(under(part, stored), weights) for part in ("original", "wiring"))
    except (SafetensorError, OSError, KeyError, IndexError, ValidationError) as error:
        raise OvduError(f"{path} is missing, truncated or damaged ({error}). Copy it again.") from error
    return Ledger(tuple(gates), original, wiring, under("layout", stored))
