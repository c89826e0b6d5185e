"""`ovdu.ledger`, which stays in the run folder: its tokens tell of the pictures, and its pins name them."""

from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.files import require_known_version, write_atomically
from ovdu.gate.circuit.stream import Stream
from ovdu.gate.detector import Detector
from ovdu.gate.ledger import Gate, GatedModel, GateRecord, Ledger, PoolGate, Wiring
from ovdu.gate.material import Material
from ovdu.models.differences import prefixed, under
from ovdu.models.model import Model
from ovdu.models.parts import Weights
from ovdu.runs.migrate import migrate_ledger

FORMAT_VERSION = 3
_RECORDS = TypeAdapter(tuple[GateRecord, ...])


def write_ledger(path: Path, model: GatedModel) -> None:
    ledger = model.ledger
    stored: dict[str, Tensor] = {}
    if wiring := ledger.wiring:
        stored |= {"depth": torch.tensor(wiring.depth), "blank": wiring.blank}
        stored |= prefixed("stream", asdict(wiring.stream)) | prefixed("detector", asdict(wiring.detector))
    for number, gate in enumerate(ledger.gates):
        if isinstance(gate, PoolGate):
            own = prefixed("patch", gate.patch)
            stored |= {f"ungated/{name}": model.ungated.weights[name] for name in gate.patch}
        else:
            # A fit adds more noise to the tokens than 8 bits do.
            material = gate.material._replace(tokens=gate.material.tokens.to(torch.float8_e4m3fn))
            own = prefixed("material", material._asdict()) | prefixed("detector", asdict(gate.detector))
            own["pinned"] = gate.pinned
        stored |= prefixed(f"gate {number}", own)
    gates = _RECORDS.dump_json(ledger.records).decode()
    metadata = {"format_version": str(FORMAT_VERSION), "tower": model.tower_key, "gates": gates}
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in stored.items()}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def with_ledger(edited: Model, path: Path) -> GatedModel:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        require_known_version(path, metadata.get("format_version"), FORMAT_VERSION)
        if metadata["tower"] != edited.tower_key:
            raise OvduError(f"{path} is the ledger of another run. Copy this run's own back.")
        records, stored = _RECORDS.validate_json(metadata["gates"]), safetensors.torch.load(path.read_bytes())
        return _assembled(
            edited, records, migrate_ledger(metadata["format_version"], stored, records, edited)
        )
    except (SafetensorError, OSError, KeyError, IndexError, TypeError, ValidationError) as error:
        raise OvduError(f"{path} is missing, truncated or damaged ({error}). Copy it again.") from error


def _assembled(edited: Model, records: tuple[GateRecord, ...], stored: Weights) -> GatedModel:
    def gate(record: GateRecord, own: Weights) -> Gate | PoolGate:
        if record.site == "pool":
            return PoolGate(record, under("patch", own))
        material = Material(**under("material", own))._replace(tokens=own["material/tokens"].half())
        return Gate(record, Detector(**under("detector", own)), material, own["pinned"])

    ledger = Ledger(tuple(gate(each, under(f"gate {number}", stored)) for number, each in enumerate(records)))
    if "depth" in stored:
        stream, detector = Stream(**under("stream", stored)), Detector(**under("detector", stored))
        ledger = Ledger(ledger.gates, Wiring(int(stored["depth"]), stream, stored["blank"], detector))
    bare = edited.without_blocks(ledger.blocks).with_weights(under("ungated", stored))
    return GatedModel.of(edited, ledger, bare)
