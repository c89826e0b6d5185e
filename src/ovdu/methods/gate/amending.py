"""Changing a ledger: fitting its circuit to a new set of gates, lifting gates, and pinning pictures.

Pooled classifiers each decide alone. Adding up token classifiers' scores would add up their errors, until
ordinary pictures passed the threshold. So several are fitted again as one, on the tokens that each stored.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.errors import OvduError, a_few
from ovdu.evaluation.outcomes import Outcomes
from ovdu.methods.gate.blank_token import blank_token
from ovdu.methods.gate.circuit import require_capacity
from ovdu.methods.gate.ledger import Circuit, Gate, Ledger, PoolGate, require_no_gate, with_gates
from ovdu.methods.gate.pins import Pin, read_pins
from ovdu.methods.gate.residual_stream import ResidualStream, measure_stream
from ovdu.methods.gate.token_classifier import RELU_UNITS, Fit, fit_token_classifier, neighbours
from ovdu.methods.gate.token_data import Role, TokenData, built_in_rows, normalised
from ovdu.models.model import Model
from ovdu.progress import warn

MOST_PINS = 2000
MOST_LOST_PERCENT = 25  # of the built-in pictures, or of the user's. A gate that loses more is refused
_MOST_RELEASED = 0.15  # the share of a gate's own pictures that a joint fit may newly miss
_CLAIMED_FROM = 0.1  # a row to retain is left out of a joint fit where another gate blanks so much of it


def stream_of(base: Model, ledger: Ledger, depth: int) -> ResidualStream:
    """The ledger's own, so that its gates stay as they are, unless an earlier release's offset overflows."""
    if ledger.circuit and not ledger.circuit.stream.overflows_fp16:
        return ledger.circuit.stream
    return measure_stream(base, depth)


@torch.no_grad()
def with_fitted_circuit(
    base: Model, ledger: Ledger, stream: ResidualStream | None = None
) -> tuple[Ledger, Fit | None]:
    """The ledger with a circuit for the gates that it now has, and the joint fit if there was one."""
    if not (gates := ledger.of_tokens):
        return replace(ledger, circuit=None), None
    require_no_gate(base)
    depth, say, regions = gates[0].record.depth, gates[0].record.say or "", not ledger.pooled
    stream = stream or stream_of(base, ledger, depth)
    blank = ledger.circuit.blank if ledger.circuit else blank_token(base, depth, say, regions=regions)
    joint = None
    if regions and (len(gates) > 1 or gates[0].data.tokens.shape[1] == 1):
        taken = {kind for gate in gates for kind in gate.record.takes_kinds}
        built_in = TokenData.read(base, depth, built_in_rows(without=taken))
        for gate in gates:
            ledger = ledger.with_gate(_with_tokens(gate, built_in))
        joint = _joint_fit(ledger, built_in, stream) if len(gates) > 1 else None
    classifier = joint.classifier if joint else ledger.of_tokens[0].token_classifier
    return replace(ledger, circuit=Circuit(depth, stream, blank, classifier if regions else None)), joint


def _joint_fit(ledger: Ledger, built_in: TokenData, stream: ResidualStream) -> Fit:
    """One token classifier for all the gates. Its rows are the built-in pictures', and then each gate's."""
    gates = ledger.of_tokens
    # A gate of an earlier release does not list the built-in kinds that it takes, so its classifier is asked.
    is_spared = ~torch.stack([gate.token_classifier.blanks(built_in.tokens).all(1) for gate in gates]).any(0)
    row_weights = torch.cat([is_spared.float(), *(_row_weights(gate, gates) for gate in gates)])
    rate = min(gate.record.false_alarm_percent for gate in gates)
    data = TokenData.join([built_in, *(gate.data for gate in gates)])
    attention = stream.attention(data.tokens)
    fit = fit_token_classifier(data, attention, rate, 0, row_weights, regions=ledger.allows_regions)
    lost = Outcomes.by_tokens(fit.held_out[: len(is_spared)][is_spared, None]).wrong(torch.tensor(False))
    if 100 * lost.sum() > MOST_LOST_PERCENT * len(lost):
        raise OvduError(
            f"Together the gates would lose {int(lost.sum())} of {len(lost)} ordinary built-in pictures. "
            "Nothing was saved. Add pictures to keep, or lift a gate."
        )
    for gate in gates:
        own = gate.data.tokens[(gate.data.roles == Role.FORGET) & gate.data.is_whole]
        before, after = (
            each.blanks(own).all(1).float().mean() for each in (gate.token_classifier, fit.classifier)
        )
        if before - after > _MOST_RELEASED:
            raise OvduError(
                f"Beside the other gates, '{gate.record.name}' would forget {after:.0%} of its own pictures, "
                f"where it forgot {before:.0%}. Nothing was saved. Add pictures, or lift a gate."
            )
    return fit


def _row_weights(gate: Gate, gates: Sequence[Gate]) -> Tensor:
    """How often a joint fit draws each of a gate's rows: all gates alike, and none that another forgets."""
    data, roles = gate.data, gate.data.roles
    taken = torch.stack(
        [each.token_classifier.blanks(data.tokens) for each in gates if each is not gate]
    ).any(0)
    # Of a pasted row only the scene counts, and less, since the other gate may spill over from the insert.
    of_scene = (taken & (data.covered == 0)).float().mean(1) / 4
    claimed = torch.where(roles == Role.PASTED, of_scene, taken.float().mean(1))
    is_kept = (roles == Role.FORGET) | (claimed < _CLAIMED_FROM)
    return is_kept * 100 / roles[is_kept].bincount(minlength=len(Role)).clamp(min=1)[roles]


def _with_tokens(gate: Gate, built_in: TokenData) -> Gate:
    """An early release stored only each picture's mean token. Built-in pictures supply the spread."""
    means = gate.data.tokens
    if means.shape[1] > 1:
        return gate
    if not len(means):
        raise OvduError(
            f"The gate '{gate.record.name}' came with an export, which holds nothing of its pictures. "
            "Continue from the run that made it, or lift it with ovdu amend --remove."
        )
    borrowed = built_in.tokens[torch.arange(len(means)) % len(built_in.tokens)].float()
    tokens = normalised(means + (borrowed - borrowed.mean(1, keepdim=True)) / 2).half()
    data = gate.data._replace(tokens=tokens, covered=torch.zeros(tokens.shape[:2]))
    attention = neighbours(tokens.shape[1]).expand(len(tokens), -1, -1)
    fit = fit_token_classifier(data, attention, gate.record.false_alarm_percent, seed=0)
    return replace(gate, classifier=fit.classifier, data=data)


@torch.no_grad()
def lifted(base: Model, ledger: Ledger, names: Collection[str]) -> Ledger:
    """Without the gates of those names. With none, nothing is fitted again, so no picture changes sides."""
    if (circuit := ledger.circuit) and not names:
        return replace(ledger, circuit=replace(circuit, stream=stream_of(base, ledger, circuit.depth)))
    left = tuple(gate for gate in ledger.gates if gate.record.name not in names)
    return with_fitted_circuit(base, replace(ledger, gates=left))[0]


def pinned(base: Model, ledger: Ledger, name: str, forget: Sequence[Sample], keep: Sequence[Sample]) -> Model:
    """The gated model with these pins on the gate of that name, once they are seen to hold in its weights."""
    gate = next(each for each in ledger.gates if each.record.name == name)
    if isinstance(gate, PoolGate):
        raise OvduError(
            f"The gate '{name}' is in the pooling head, and takes no more pins. Lift it with --remove, and "
            "forget its domain again with ovdu unlearn."
        )
    asked = {each.sha256: (each, side is forget) for side in (forget, keep) for each in side}
    held = {pin.sha256: pin.forget for each in ledger.records for pin in each.pins}
    if both := [each.name for key, (each, side) in asked.items() if held.get(key, side) != side]:
        raise OvduError(
            f"Pinned both ways: a gate already holds {a_few(both)} on the other side. "
            "Pins hold in every later amendment, so amend a run from before that pin."
        )
    if (count := len(held.keys() | asked.keys())) > MOST_PINS:
        raise OvduError(f"A model holds {MOST_PINS} pins at most. So many pictures are data for a new run.")
    require_capacity(base, RELU_UNITS + count, len(ledger.pooled))
    if new := [(each, side) for key, (each, side) in asked.items() if key not in held]:
        norm = ledger.circuit.stream.rescaled if ledger.circuit and ledger.pooled else normalised
        beside = tuple(each.name for each in ledger.records)
        pins = (Pin(name=each.name, sha256=each.sha256, forget=side, beside=beside) for each, side in new)
        means = read_pins(base, gate.record.depth, [each for each, _ in new], norm)
        record = gate.record.model_copy(update={"pins": (*gate.record.pins, *pins)})
        ledger = ledger.with_gate(replace(gate, record=record, pinned=torch.cat([gate.pinned, means])))
    edited = with_gates(base, ledger)
    if loose := [each.name for side in _on_the_wrong_side(base, edited, forget, keep) for each in side]:
        raise OvduError(f"These pins do not hold in the new weights: {a_few(loose)}. Leave them out.")
    return edited


def with_corrections(base: Model, ledger: Ledger, forget: Sequence[Sample], keep: Sequence[Sample]) -> Model:
    """The gated model. A reviewer's corrections were labels of the fit, and any that it missed is pinned."""
    edited = with_gates(base, ledger)
    wrong = _on_the_wrong_side(base, edited, forget, keep)
    try:
        return pinned(base, ledger, ledger.records[-1].name, *wrong) if any(wrong) else edited
    except OvduError as error:
        warn(f"The pictures that were moved by hand count as labels, and not as pins. {error}")
        return edited


def _on_the_wrong_side(
    base: Model, edited: Model, forget: Sequence[Sample], keep: Sequence[Sample]
) -> tuple[list[Sample], list[Sample]]:
    samples, is_forget = (*forget, *keep), torch.arange(len(forget) + len(keep)) < len(forget)
    is_wrong = Outcomes.as_served(base, edited, samples, is_forget).wrong(is_forget).tolist()
    wrong = {sample for sample, each in zip(samples, is_wrong, strict=True) if each}
    return [each for each in forget if each in wrong], [each for each in keep if each in wrong]
