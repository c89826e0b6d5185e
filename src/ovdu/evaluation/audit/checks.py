"""The checks by name, and the audit that is made of them."""

from collections.abc import Collection, Iterator

from ovdu.errors import OvduError
from ovdu.evaluation.audit import findings
from ovdu.evaluation.audit.accuracy import USUAL, answers, confidence, damage, handling, zero_shot
from ovdu.evaluation.audit.probing import Probed, depth, probes, tokens
from ovdu.evaluation.audit.regions import regions
from ovdu.evaluation.audit.results import Audit, Check, DomainErrors, best_of
from ovdu.evaluation.audit.retrieval import retrieval, search
from ovdu.evaluation.audit.robustness import attacks
from ovdu.evaluation.audit.serving import serving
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
_SLOW = {"depth": depth, "attacks": attacks, "serving": serving, "handling": handling}
CHECKS = _DEFAULT | _SLOW
_TARGET_NOTES = {
    "labels": "The data has no classes, so the audit probes for the base model's own answers over {} labels. "
    "Accuracy is agreement with those answers.",
    "clusters": "The data has no classes, so the audit probes for {} clusters of the base model's "
    "embeddings, and the nearest cluster stands in for the zero-shot answer. --labels probes for words.",
}


def choose_checks(asked: Collection[str], model: Model | None = None) -> tuple[str, ...]:
    """The default checks and those that `asked` adds, as far as they apply to `model`."""
    added = {match_name("check", name, (*CHECKS, "all")) for name in asked}
    unfit = {"answers"} if model and not model.readout.question else set()
    if model and not model.readout.has_one_embedding:
        unfit.add("search")
        if "search" in added:
            raise OvduError(
                f"The check 'search' needs one embedding to compare with text, and '{model.name}' "
                f"{model.readout.manner}. Use --checks retrieval."
            )
    return tuple(name for name in CHECKS if name not in unfit and (name in _DEFAULT or added & {name, "all"}))


def examine(subject: Subject, added: Collection[str] = (), earlier: Audit | None = None) -> Audit:
    """Run the checks, and draw the conclusions. `earlier` is the audit that this one will replace."""
    (base, edited), rates = subject.models, subject.comparison.drift
    checks = {name: CHECKS[name](subject) for name in choose_checks(added, base)}
    usual = checks["zero-shot"].measures[USUAL]
    if (
        earlier
        and (earlier.edited_fingerprint, earlier.target) == (edited.fingerprint, subject.target)
        and earlier.checks["zero-shot"].measures[USUAL].pooled == usual.pooled
    ):
        checks = _with_earlier(checks, earlier)
    prompts = [each for each in checks["zero-shot"].measures.values() if each.pooled.comes_back] or [usual]
    fitted = Probed.of(subject).fitted_per_class
    ruling = findings.rule(best_of(prompts).pooled, findings.measures_of(checks, "probes"), fitted)
    token_verdict, token_reason = findings.rule_on_tokens(findings.measures_of(checks, "tokens"), fitted)
    return Audit(
        **ruling._asdict(),
        token_verdict=token_verdict,
        token_reason=token_reason,
        with_embeddings=findings.with_embeddings(checks),
        with_weights=findings.with_weights(checks),
        damage=tuple(findings.damage_warnings(checks, rates)),
        retention_lost=findings.retention_lost(checks, rates, subject.target),
        target=subject.target,
        target_note=_TARGET_NOTES.get(subject.target, "").format(len(subject.classes)) or None,
        forget=subject.comparison.split.forget,
        base=base.name,
        edited=edited.name,
        edited_fingerprint=edited.fingerprint,
        checks=checks,
        drift=rates,
        domains=tuple(_errors_by_domain(subject)),
        warnings=(),
        date=today(),
    )


def _with_earlier(checks: dict[str, Check], earlier: Audit) -> dict[str, Check]:
    """Keep the slow checks and general sets of an audit of the same pictures, unless they were run again."""
    checks = checks | {name: earlier.checks[name] for name in _SLOW if name in earlier.checks.keys() - checks}
    measures = checks["damage"].measures
    kept = {
        f"{key} (earlier)": each
        for key, each in earlier.checks["damage"].measures.items()
        if key.startswith("general/") and each.title not in {new.title for new in measures.values()}
    }
    if kept:
        checks["damage"] = checks["damage"].model_copy(update={"measures": measures | kept, "notes": ()})
    return checks


def _errors_by_domain(subject: Subject) -> Iterator[DomainErrors]:
    split, wrong = subject.comparison.split, subject.comparison.outcomes.wrong(subject.comparison.is_forget)
    for name in dict.fromkeys(each.domain for each in split.test):
        own, side = wrong[subject.in_domain(name)], "forget" if name in split.forget else "retain"
        yield DomainErrors(name=name, side=side, pictures=len(own), wrong=int(own.sum()))
