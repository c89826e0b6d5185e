"""From a ledger's gates to what the circuit needs: room in the residual stream, and the blank token.

Pooled classifiers vote each for itself. Adding token classifiers' votes would add their errors, until
ordinary pictures passed the threshold, so several are fitted again together, on the tokens that each kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.evaluation.outcomes import Outcomes
from ovdu.methods.gate.blank import blank_token
from ovdu.methods.gate.circuit.stream import Stream
from ovdu.methods.gate.detector import normalised
from ovdu.methods.gate.fitting import MOST_LOST_PERCENT, Fit, fit_detector
from ovdu.methods.gate.ledger import Gate, Ledger, Wiring
from ovdu.methods.gate.material import Material
from ovdu.methods.gate.rows import Role, ordinary_rows
from ovdu.methods.gate.survey import stream_of
from ovdu.methods.gate.tally import neighbours
from ovdu.methods.gate.traces import require_bare
from ovdu.models.model import Model

_MOST_RELEASED = 0.15
"""The share of a gate's own pictures that the joint detector may miss, beyond those that its own does."""


@torch.no_grad()
def rewired(bare: Model, ledger: Ledger, stream: Stream | None = None) -> tuple[Ledger, Fit | None]:
    """The ledger as it can be written into `bare`, which has no gate; and any joint fit of several."""
    if not (gates := ledger.of_tokens):
        return replace(ledger, wiring=None), None
    require_bare(bare)
    depth, taken = gates[0].record.depth, {kind for gate in gates for kind in gate.record.takes_kinds}
    stream = stream or stream_of(bare, ledger, depth)
    say, is_pooled = gates[0].record.say or "", bool(ledger.pooled)
    blank = ledger.wiring.blank if ledger.wiring else blank_token(bare, depth, say, regions=not is_pooled)
    if is_pooled:
        return replace(ledger, wiring=Wiring(depth, stream, blank, None)), None
    ordinary = cache(lambda: Material.read(bare, depth, ordinary_rows(taken)))
    for gate in gates:
        ledger = ledger.with_gate(_with_tokens(gate, ordinary))
    fit = _joint_fit(ledger, ordinary(), stream) if len(gates) > 1 else None
    detector = fit.detector if fit else ledger.of_tokens[0].detector
    return replace(ledger, wiring=Wiring(depth, stream, blank, detector)), fit


def _joint_fit(ledger: Ledger, ordinary: Material, stream: Stream) -> Fit:
    """Its rows are the built-in pictures', and then each gate's."""
    gates = ledger.of_tokens
    parts = [gate.material for gate in gates]
    # A gate of an earlier release does not say which built-in kinds it takes.
    is_spared = ~torch.stack([gate.detector.blanks(ordinary.tokens).all(1) for gate in gates]).any(0)
    shares = [_shares(gate, [each for each in gates if each is not gate]) for gate in gates]
    rate = min(gate.record.false_alarm_percent for gate in gates) / 100
    material = Material.join([ordinary, *parts])
    fit = fit_detector(
        material,
        stream.around(material.tokens),
        rate,
        seed=0,
        shares=torch.cat([is_spared.float(), *shares]),
        regions=ledger.allows_regions,
    )
    spared = fit.held_out[: len(is_spared)][is_spared]
    lost = Outcomes.by_tokens(spared[:, None]).wrong(torch.tensor(False))
    if 100 * lost.sum() > MOST_LOST_PERCENT * len(lost):
        raise OvduError(
            f"Together the gates would lose {int(lost.sum())} of {len(lost)} ordinary built-in pictures. "
            "Nothing was saved. Add pictures to keep, or lift a gate."
        )
    for gate in gates:
        own = gate.material.tokens[(gate.material.roles == Role.FORGET) & gate.material.is_whole]
        before, after = (each.blanks(own).all(1).float().mean() for each in (gate.detector, fit.detector))
        if before - after > _MOST_RELEASED:
            raise OvduError(
                f"Beside the other gates, '{gate.record.name}' would forget {after:.0%} of its own pictures, "
                f"where it forgot {before:.0%}. Nothing was saved. Add pictures, or lift a gate."
            )
    return fit


def _shares(gate: Gate, others: Sequence[Gate]) -> Tensor:
    """How often each of a gate's rows is drawn: all gates alike, and none that another one forgets."""
    material, roles = gate.material, gate.material.roles
    taken = torch.stack([each.detector.blanks(material.tokens) for each in others]).any(0)
    spilt = torch.where(
        roles == Role.PASTED, (taken & (material.covered == 0)).float().mean(1) / 4, taken.float().mean(1)
    )
    is_kept = (roles == Role.FORGET) | (spilt < 0.1)
    return is_kept * 100 / roles[is_kept].bincount(minlength=len(Role)).clamp(min=1)[roles]


def _with_tokens(gate: Gate, ordinary: Callable[[], Material]) -> Gate:
    """Earlier releases kept each picture's mean token alone. Built-in pictures lend it their spread."""
    means = gate.material.tokens
    if means.shape[1] > 1:
        return gate
    if not len(means):
        raise OvduError(
            f"The gate '{gate.record.name}' came with an export, which holds nothing of its pictures. "
            "Continue from the run that made it, or lift it with ovdu amend --remove."
        )
    lent = ordinary().tokens[torch.arange(len(means)) % len(ordinary().tokens)].float()
    tokens = normalised(means + (lent - lent.mean(1, keepdim=True)) / 2).half()
    material = gate.material._replace(tokens=tokens, covered=torch.zeros(tokens.shape[:2]))
    around = neighbours(tokens.shape[1]).expand(len(tokens), -1, -1)
    fit = fit_detector(material, around, gate.record.false_alarm_percent / 100, seed=0)
    return replace(gate, classifier=fit.detector, material=material)
