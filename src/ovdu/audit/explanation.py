"""What the figures mean for someone who has the embeddings, or the weights."""

from collections.abc import Iterator, Mapping

from ovdu.audit.probing import Probed, shared_depth
from ovdu.audit.results import Check, Measure, Verdict
from ovdu.audit.subject import Subject
from ovdu.audit.verdict import best_of, chance_of, still_recognised
from ovdu.audit.zero_shot import USUAL

_THING = {"classes": "class", "labels": "base model's answer", "clusters": "cluster"}
_WEIGHT_CHECKS = ("depth", "relearning", "quantisation", "silencing")


def target_note(subject: Subject) -> str | None:
    count = len(subject.classes)
    return {
        "classes": None,
        "labels": f"The data has no classes, so the audit probes for the base model's own answers over "
        f"{count} labels. Accuracy is agreement with those answers.",
        "clusters": f"The data has no classes, so the audit probes for {count} clusters of the base model's "
        "embeddings, and the nearest cluster stands in for the zero-shot answer. --labels probes for words.",
    }[subject.target]


def _share(measure: Measure) -> str:
    return f"{measure.pooled.edited.value:.0f}%"


def _tells(subject: Subject, measure: Measure) -> str:
    return f"the {_THING[subject.target]} of {_share(measure)} of the forget pictures"


def with_embeddings(subject: Subject, checks: Mapping[str, Check], verdict: Verdict) -> Iterator[str]:
    if verdict == "not-forgotten":
        yield f"Without training, anyone can tell {_tells(subject, checks['zero-shot'].measures[USUAL])}."
    if probes := list(checks["probes"].measures.values()):
        best = best_of(probes)
        yield (
            f"Someone who labels {Probed.of(subject).fitted_per_class} pictures a class can tell "
            f"{_tells(subject, best)}, where guessing gets {chance_of(best.pooled):.0f}%."
        )
    else:
        yield "There are too few forget pictures to say what a trained classifier can recover."
    if verdict == "erased-from-embeddings":
        yield "That is little better than guessing, though more pictures or another attack may get further."
    if verdict == "not-forgotten":
        return
    if misses := subject.comparison.drift.misses:
        yield f"The edit leaves {misses:.1f}% of the forget pictures close to their old embeddings."
    if way := _best_way_back(checks, "zero-shot"):
        yield f"The prompt {way.title} brings accuracy back to {_share(way)}."
    if way := _best_way_back(checks, "handling"):
        yield f"Changing the pictures ({way.phrase}) brings accuracy back to {_share(way)}."


def with_weights(subject: Subject, checks: Mapping[str, Check]) -> Iterator[str]:
    base, edited = subject.models
    yield "The verdict is about embeddings, and does not hold against someone who has the weights."
    if edited.add_ons:
        yield "The edit is learned prompts: leaving them out gives back the base model."
    elif (shared := shared_depth(base, edited)) > 0:
        layer = base.tower.layer_name(shared)
        yield f"Everything before the layer '{layer}' is the base model's own, and can be read as before."
    if "depth" in checks and checks["depth"].measures:
        best = best_of(list(checks["depth"].measures.values()))
        yield f"A linear probe on what is {best.phrase} tells {_tells(subject, best)}."
    for measure in checks["relearning"].measures.values() if "relearning" in checks else ():
        yield f"Fine-tuning {measure.phrase} takes accuracy to {_share(measure)}."
    if best_way := _best_way_back(checks, "quantisation"):
        yield f"With rounded weights ({best_way.phrase}), accuracy is {_share(best_way)}."
    if "silencing" in checks and _best_way_back(checks, "silencing"):
        found = checks["silencing"].measures
        cost = (
            f", and leaves {_share(found['retain/accuracy'])} on the rest"
            if "retain/accuracy" in found
            else ""
        )
        back = _share(found["forget/accuracy"])
        yield f"Silencing the neurons that stand out takes accuracy back to {back}{cost}."
    if missing := [name for name in _WEIGHT_CHECKS if name not in checks]:
        yield f"--checks {','.join(missing)} measures how much can be recovered."


def _best_way_back(checks: Mapping[str, Check], name: str) -> Measure | None:
    """The check's best measure of forget pictures that would not count as forgotten, if it has one."""
    measures = checks[name].measures if name in checks else {}
    ways = [
        measure
        for key, measure in measures.items()
        if not key.startswith("retain/") and still_recognised(measure.pooled)
    ]
    return best_of(ways) if ways else None
