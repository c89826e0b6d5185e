"""Changing a ledger's gates after their first fit: more pictures, pins, and checking all of them again."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.data.messages import a_few
from ovdu.data.views import ORIGINAL, RECOMPRESSED, View
from ovdu.errors import OvduError
from ovdu.gate.detector import ConflictError, Fit, Rows, fit_detector, obeying, scores
from ovdu.gate.evidence import Evidence, read_features, whole
from ovdu.gate.sites import SITES, rebuilt, without_gates
from ovdu.models.edit import Edit
from ovdu.models.ledger import Gate, Ledger, Pin
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.scoring.activations import read_tokens
from ovdu.scoring.embedding import outputs, read_out
from ovdu.scoring.metrics import FORGOTTEN_BELOW, cosines


def features_for(gate: Gate, model: Model, samples: Sequence[Sample]) -> Tensor:
    """(pictures, width): what the gate's detector reads of them."""
    return read_features(model, gate.record.site, [gate.record.depth], samples, whole(model))[:, 0]


def read_pins(gate: Gate, ledger: Ledger, model: Model, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """`Gate.pinned` and `Gate.blurs` for these pictures, as they are and recompressed."""
    site, depth = SITES[gate.record.site], gate.record.depth

    def read(tokens: Tokens) -> Tensor:
        return torch.cat(
            [site.features(model, depth, tokens).cpu(), site.blurs(model, ledger, depth, tokens)], 1
        )

    views = (
        read_tokens(model, samples, depth, read, whole(model, view)) for view in (ORIGINAL, RECOMPRESSED)
    )
    both, width = torch.stack([torch.stack(list(view)) for view in views], 1), len(gate.detector) - 1
    return both[..., :width], both[..., width:]


def forgotten(bare: Model, edited: Model, samples: Sequence[Sample], view: View = ORIGINAL) -> list[bool]:
    """By the weights themselves."""
    if not samples:
        return []
    embeddings = outputs("embedding", [bare, edited], samples, whole(bare, view))
    return (cosines(*embeddings) < FORGOTTEN_BELOW).tolist()


def neighbours(ledger: Ledger, gate: Gate) -> list[Gate]:
    """The other gates that read the same features."""
    return [each for each in ledger.at(gate.record.site) if each.record.name != gate.record.name]


def pinning(
    gate: Gate, ledger: Ledger, model: Model, forget: Sequence[Sample], keep: Sequence[Sample]
) -> Gate:
    """With these pins added. The detector does not obey them yet."""
    if not (samples := (*forget, *keep)):
        return gate
    pins = [
        Pin(name=each.name, sha256=each.sha256, forget=place < len(forget))
        for place, each in enumerate(samples)
    ]
    features, blurs = read_pins(gate, ledger, model, samples)
    record = gate.record.model_copy(update={"pins": (*gate.record.pins, *pins)})
    return replace(
        gate, record=record, pinned=torch.cat([gate.pinned, features]), blurs=torch.cat([gate.blurs, blurs])
    )


def refitted(gate: Gate, ledger: Ledger, *, held_out: bool) -> Gate:
    """On all of its evidence, or without the pictures that are held out."""
    rows = Evidence(**gate.evidence).rows(held_out=held_out)
    gate = replace(gate, record=gate.record.model_copy(update={"covers_all": not held_out}))
    return obeying_pins(gate, fit_detector(rows, gate.record.false_alarm_percent / 100), rows, ledger)


def obeying_pins(gate: Gate, fit: Fit, rows: Rows, ledger: Ledger) -> Gate:
    """Its own, and every picture that another gate must keep."""
    pins = [
        (pin, features, blurs[:, gate.place])
        for each in (gate, *neighbours(ledger, gate))
        for pin, features, blurs in zip(each.record.pins, each.pinned, each.blurs, strict=True)
        if each is gate or not pin.forget
    ]
    owners = [pin for pin, features, _ in pins for _ in features]
    pinned = torch.cat([rows.features[:0], *(features for _, features, _ in pins)])
    sides = torch.tensor([1.0 if pin.forget else -1.0 for pin in owners])
    try:
        detector = obeying(fit, rows, pinned, sides, torch.cat([sides[:0], *(blurs for *_, blurs in pins)]))
    except ConflictError as conflict:
        names = dict.fromkeys(
            f"{owners[row].name} ({'forget' if owners[row].forget else 'keep'})" for row in conflict.args[0]
        )
        raise OvduError(
            f"The pins of the gate '{gate.record.name}' cannot all hold without spoiling it for the rest. "
            f"These pull hardest: {a_few(list(names))}. Leave some of them out."
        ) from conflict
    return SITES[gate.record.site].armed(replace(gate, detector=detector), torch.cat([rows.features, pinned]))


def taken_by(gates: Sequence[Gate], features: Tensor) -> Tensor:
    """(gates, pictures): whether each fires."""
    return torch.stack(
        [features[:, 0] > torch.inf, *(scores(gate.detector, features) > 0 for gate in gates)]
    )[1:]


@torch.no_grad()
def checked(model: Model, ledger: Ledger) -> Edit:
    """`rebuilt`, once the new weights are seen to take each gate's canaries."""
    edit = rebuilt(model, ledger)
    models = without_gates(model), edit.apply(model)
    for gate in ledger.gates:
        if not gate.evidence:
            continue
        tokens = Tokens.of(gate.evidence["canaries"]).to(model.device)
        before, after = (
            torch.stack([output["embedding"] for output in read_out(each, tokens, gate.record.depth)])
            for each in models
        )
        if cosines(before, after).min() >= FORGOTTEN_BELOW:
            raise OvduError(
                f"The gate '{gate.record.name}' would not hold: with the new weights, the pictures that it "
                "is surest of come out as before. Nothing was saved. Leave out pins, or use another site."
            )
    return edit
