"""The checks by name, and an audit made of them."""

from collections.abc import Collection, Mapping

from ovdu.audit import explanation
from ovdu.audit.answers import answers
from ovdu.audit.damage import damage, damage_warnings, retention_lost
from ovdu.audit.handling import handling
from ovdu.audit.probing import Probed, depth, probes, tokens
from ovdu.audit.quantisation import int8, quantisation
from ovdu.audit.relearning import relearning
from ovdu.audit.results import Audit, Check
from ovdu.audit.retrieval import lengths, retrieval, search
from ovdu.audit.silencing import silencing
from ovdu.audit.subject import Subject
from ovdu.audit.verdict import rule, rule_on_tokens
from ovdu.audit.zero_shot import USUAL, confidence, zero_shot
from ovdu.names import match_name

_DEFAULT = {
    "zero-shot": zero_shot,
    "probes": probes,
    "tokens": tokens,
    "answers": answers,
    "retrieval": retrieval,
    "search": search,
    "lengths": lengths,
    "confidence": confidence,
    "damage": damage,
}
"""They need no picture beyond those that a run has already read. `answers` is for models that talk."""
_SLOW = {
    "depth": depth,
    "relearning": relearning,
    "quantisation": quantisation,
    "int8": int8,
    "silencing": silencing,
    "handling": handling,
}
CHECKS = _DEFAULT | _SLOW


def choose_checks(asked: Collection[str]) -> tuple[str, ...]:
    """The default checks, and those that `asked` adds."""
    added = {match_name("check", name, (*CHECKS, "all")) for name in asked}
    return tuple(name for name in CHECKS if name in _DEFAULT or added & {name, "all"})


def examine(subject: Subject, added: Collection[str] = (), earlier: Audit | None = None) -> Audit:
    """The slow checks of `earlier`, an audit of the same models and pictures, are kept unless made again."""
    chosen = [name for name in choose_checks(added) if name != "answers" or subject.models[0].talks]
    checks = {name: CHECKS[name](subject) for name in chosen}
    if earlier and _is_same_subject(earlier, subject, checks):
        checks |= {
            name: found for name, found in earlier.checks.items() if name in _SLOW and name not in checks
        }
        general = {each.title for each in checks["damage"].measures.values()}
        kept = {
            f"{key} (earlier)": each
            for key, each in earlier.checks["damage"].measures.items()
            if key.startswith("general/") and each.title not in general
        }
        if kept:
            update = {"measures": checks["damage"].measures | kept, "notes": ()}
            checks["damage"] = checks["damage"].model_copy(update=update)
    ruling = rule(
        checks["zero-shot"].measures[USUAL].pooled,
        list(checks["probes"].measures.values()),
        Probed.of(subject).fitted_per_class,
    )
    on_tokens = rule_on_tokens(list(checks["tokens"].measures.values()), Probed.of(subject).fitted_per_class)
    (base, edited), lost = subject.models, retention_lost(subject)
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
        token_verdict=on_tokens[0],
        token_reason=on_tokens[1],
        retention_lost=lost,
    )


def _is_same_subject(earlier: Audit, subject: Subject, checks: Mapping[str, Check]) -> bool:
    return (
        earlier.edited_fingerprint == subject.models[1].fingerprint
        and earlier.target == subject.target
        and earlier.checks["zero-shot"].measures[USUAL].pooled == checks["zero-shot"].measures[USUAL].pooled
    )
