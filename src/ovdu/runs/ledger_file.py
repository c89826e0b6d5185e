"""`ovdu.ledger`, which holds a model's gates as data, and `classifier.npz`.

The ledger never ships with the checkpoint, because its tokens and pins reveal the pictures.
"""

import io
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ovdu.domain.classifier import Classifier
from ovdu.errors import OvduError
from ovdu.files import require_known_version, write_atomically
from ovdu.methods.gate.ledger import Circuit, Gate, GatedModel, GateRecord, Ledger, PoolGate, ledger_of
from ovdu.methods.gate.pooled_classifier import PooledClassifier
from ovdu.methods.gate.residual_stream import ResidualStream
from ovdu.methods.gate.token_classifier import TokenClassifier
from ovdu.methods.gate.token_data import TokenData
from ovdu.models.edit import prefixed, under
from ovdu.models.model import Model
from ovdu.models.parts import Weights
from ovdu.runs.migrate import migrate_ledger

T = TypeVar("T")

FORMAT_VERSION = 4
_STORED_NAMES = {"output_weights": "heights"}
_RECORDS = TypeAdapter(tuple[GateRecord, ...])


def write_ledger(path: Path, model: Model) -> None:
    ledger = ledger_of(model)
    stored: dict[str, Tensor] = {}
    if circuit := ledger.circuit:
        stored |= {"depth": torch.tensor(circuit.depth), "blank": circuit.blank}
        stored |= _stored("stream", circuit.stream) | _stored("detector", circuit.classifier)
    for number, gate in enumerate(ledger.gates):
        if isinstance(gate, PoolGate):
            own = prefixed("patch", gate.patch)
            stored |= {f"ungated/{name}": model.without_gates().weights[name] for name in gate.patch}
        else:
            material = gate.data._replace(tokens=gate.data.tokens.to(torch.float8_e4m3fn))
            own = prefixed("material", material._asdict()) | {"pinned": gate.pinned}
            own |= _stored(
                "detector" if isinstance(gate.classifier, TokenClassifier) else "pooled", gate.classifier
            )
            own |= _stored("on embedding", gate.on_embedding)
        stored |= prefixed(f"gate {number}", own)
    gates = _RECORDS.dump_json(ledger.records).decode()
    metadata = {"format_version": str(FORMAT_VERSION), "tower": model.tower_key, "gates": gates}
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in stored.items()}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def _stored(name: str, part: Any) -> dict[str, Tensor]:
    fields = asdict(part) if part else {}
    return prefixed(name, {_STORED_NAMES.get(field, field): tensor for field, tensor in fields.items()})


def _restored(kind: type[T], name: str, stored: Weights) -> T | None:
    own, fields = under(name, stored), {key: field for field, key in _STORED_NAMES.items()}
    return kind(**{fields.get(key, key): tensor for key, tensor in own.items()}) if own else None


def write_classifiers(path: Path, names: Sequence[str], edited: Model, trained: Classifier | None) -> None:
    """Save each takedown's logistic regression on the base's unit embedding, for use with NumPy alone.

    A file that lacked one of `names` would pass its whole domain, so none is written unless all have a
    classifier. One that was fitted on top of a trained edit reads other embeddings, and is never saved.
    """
    found = [gate.on_embedding for gate in ledger_of(edited).of_tokens] or [trained]
    if len(classifiers := [each for each in found if each]) == len(names) > 0:
        weight = np.stack([each.weight.cpu() for each in classifiers], -1)
        bias = np.stack([each.bias.cpu() for each in classifiers], -1)
        np.savez(file := io.BytesIO(), names=list(names), weight=weight, bias=bias)
        write_atomically(path, file.getvalue())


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
        material = TokenData(**under("material", own))._replace(tokens=own["material/tokens"].half())
        classifier = _restored(TokenClassifier, "detector", own) or PooledClassifier(**under("pooled", own))
        return Gate(record, classifier, material, own["pinned"], _restored(Classifier, "on embedding", own))

    ledger = Ledger(tuple(gate(each, under(f"gate {number}", stored)) for number, each in enumerate(records)))
    if "depth" in stored:
        stream, detector = (
            ResidualStream(**under("stream", stored)),
            _restored(TokenClassifier, "detector", stored),
        )
        ledger = Ledger(ledger.gates, Circuit(int(stored["depth"]), stream, stored["blank"], detector))
    ungated = edited.without_blocks(ledger.blocks).with_weights(under("ungated", stored))
    return GatedModel.of(edited, ledger, ungated)
