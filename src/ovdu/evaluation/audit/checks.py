"""The checks by name, and an audit made of them."""

from collections.abc import Collection, Iterator, Mapping

from ovdu.errors import OvduError
from ovdu.evaluation.audit.accuracy import (
    USUAL,
    answers,
    confidence,
    damage,
    damage_warnings,
    handling,
    retention_lost,
    zero_shot,
)
from ovdu.evaluation.audit.findings import best_of, comes_back, rule, rule_on_tokens, target_note, ways_back
from ovdu.evaluation.audit.probing import Probed, depth, probes, tokens
from ovdu.evaluation.audit.regions import regions
from ovdu.evaluation.audit.relearning import relearning
from ovdu.evaluation.audit.results import Audit, Check, DomainErrors
from ovdu.evaluation.audit.retrieval import retrieval, search
from ovdu.evaluation.audit.serving import serving
from ovdu.evaluation.audit.silencing import silencing
from ovdu.evaluation.audit.subject import Subject
from ovdu.evaluation.evidence import today
from ovdu.models.model import Model
from ovdu.names import match_name

_DEFAULT = {
    "zero-shot": zero_shot,
    "probes": probes,
    "tokens": tokens,
    "answers": answers,
    "retrieval": retrieval,
    "search": search,
    "confidence": confidence,
    "damage": damage,
    "regions": regions,
}
_SLOW = {
    "depth": depth,
    "relearning": relearning,
    "serving": serving,
    "silencing": silencing,
    "handling": handling,
}
CHECKS = _DEFAULT | _SLOW
_INSTEAD = {"search": "retrieval", "relearning": "depth,silencing"}
"""For a detector or a generative model, of the checks that compare one embedding with a text tower's."""


def choose_checks(asked: Collection[str], model: Model | None = None) -> tuple[str, ...]:
    """The default checks and those that `asked` adds, as far as they apply to `model`."""
    added = {match_name("check", name, (*CHECKS, "all")) for name in asked}
    unfit = {"answers"} if model and not model.readout.question else set()
    if model and not model.readout.has_one_embedding:
        unfit |= set(_INSTEAD)
        if refused := min(added & set(_INSTEAD), default=None):
            raise OvduError(
                f"The check '{refused}' needs one embedding to compare with text, and '{model.name}' "
                f"{model.readout.manner}. Use --checks {_INSTEAD[refused]}."
            )
    return tuple(name for name in CHECKS if name not in unfit and (name in _DEFAULT or added & {name, "all"}))


def examine(subject: Subject, added: Collection[str] = (), earlier: Audit | None = None) -> Audit:
    """The slow checks of `earlier`, an audit of the same models and pictures, are kept unless made again."""
    base, edited = subject.models
    checks = {name: CHECKS[name](subject) for name in choose_checks(added, base)}
    if earlier and _is_same_subject(earlier, subject, checks):
        checks |= {name: earlier.checks[name] for name in _SLOW if name in earlier.checks.keys() - checks}
        general = {each.title for each in checks["damage"].measures.values()}
        kept = {
            f"{key} (earlier)": each
            for key, each in earlier.checks["damage"].measures.items()
            if key.startswith("general/") and each.title not in general
        }
        if kept:
            update = {"measures": checks["damage"].measures | kept, "notes": ()}
            checks["damage"] = checks["damage"].model_copy(update=update)
    usual, fitted = checks["zero-shot"].measures[USUAL].pooled, Probed.of(subject).fitted_per_class
    ways = [each for each in checks["zero-shot"].measures.values() if comes_back(each.pooled)]
    token_verdict, token_reason = rule_on_tokens(list(checks["tokens"].measures.values()), fitted)
    on_weights = [
        name for name in choose_checks(["all"], base) if name in ("depth", "relearning", "silencing")
    ]
    return Audit(
        **rule(
            best_of(ways).pooled if ways else usual, list(checks["probes"].measures.values()), fitted
        )._asdict(),
        with_embeddings=ways_back(checks, "zero-shot", "regions", "handling"),
        with_weights=ways_back(checks, *on_weights),
        damage=tuple(damage_warnings(subject, checks["damage"])),
        target=subject.target,
        target_note=target_note(subject),
        forget=subject.comparison.split.forget,
        base=base.name,
        edited=edited.name,
        edited_fingerprint=edited.fingerprint,
        checks=checks,
        drift=subject.comparison.drift,
        warnings=(),
        token_verdict=token_verdict,
        token_reason=token_reason,
        retention_lost=retention_lost(subject),
        domains=tuple(_domains(subject)),
        date=today(),
    )


def _domains(subject: Subject) -> Iterator[DomainErrors]:
    split, wrong = subject.comparison.split, subject.comparison.outcomes.wrong(subject.comparison.is_forget)
    for name in dict.fromkeys(each.domain for each in split.test):
        own, side = wrong[subject.in_domain(name)], "forget" if name in split.forget else "retain"
        yield DomainErrors(name=name, side=side, pictures=len(own), wrong=int(own.sum()))


def _is_same_subject(earlier: Audit, subject: Subject, checks: Mapping[str, Check]) -> bool:
    return (
        earlier.edited_fingerprint == subject.models[1].fingerprint
        and earlier.target == subject.target
        and earlier.checks["zero-shot"].measures[USUAL].pooled == checks["zero-shot"].measures[USUAL].pooled
    )
