"""The checks by name, and an audit made of them."""

from collections.abc import Collection

from ovdu.audit import explanation
from ovdu.audit.damage import damage, damage_warnings
from ovdu.audit.handling import handling
from ovdu.audit.probing import Probed, depth, probes
from ovdu.audit.quantisation import quantisation
from ovdu.audit.relearning import relearning
from ovdu.audit.results import Audit
from ovdu.audit.retrieval import retrieval
from ovdu.audit.subject import Subject
from ovdu.audit.verdict import rule
from ovdu.audit.zero_shot import USUAL, confidence, zero_shot
from ovdu.names import match_name

_DEFAULT = {
    "zero-shot": zero_shot,
    "probes": probes,
    "retrieval": retrieval,
    "confidence": confidence,
    "damage": damage,
}
"""They need no picture beyond the embeddings that a run has already computed."""
_SLOW = {"depth": depth, "relearning": relearning, "quantisation": quantisation, "handling": handling}
CHECKS = _DEFAULT | _SLOW


def choose_checks(asked: Collection[str]) -> tuple[str, ...]:
    """The default checks, and those that `asked` adds."""
    added = {match_name("check", name, (*CHECKS, "all")) for name in asked}
    return tuple(name for name in CHECKS if name in _DEFAULT or added & {name, "all"})


def examine(subject: Subject, added: Collection[str] = ()) -> Audit:
    checks = {name: CHECKS[name](subject) for name in choose_checks(added)}
    ruling = rule(
        checks["zero-shot"].measures[USUAL].pooled,
        list(checks["probes"].measures.values()),
        Probed.of(subject).fitted_per_class,
    )
    base, edited = subject.models
    return Audit(
        **ruling._asdict(),
        with_embeddings=" ".join(explanation.with_embeddings(subject, checks, ruling.verdict)),
        with_weights=" ".join(explanation.with_weights(subject, checks)),
        damage=tuple(damage_warnings(subject, checks["damage"])),
        target=subject.target,
        target_note=explanation.target_note(subject),
        forget=subject.comparison.split.forget,
        base=base.name,
        edited=edited.name,
        edited_fingerprint=edited.fingerprint,
        checks=checks,
        drift=subject.comparison.drift,
        warnings=(),
    )
