"""The ways back to the forget pictures that the checks found, which neither verdict reads."""

from collections.abc import Iterator, Mapping

from ovdu.evaluation.audit.results import Check
from ovdu.evaluation.audit.ruling import best_of
from ovdu.evaluation.audit.subject import Subject

_NOT_OF_ANSWERS = ("retain/", "forget/blanked", "forget/scene")


def target_note(subject: Subject) -> str | None:
    count = len(subject.classes)
    return {
        "classes": None,
        "labels": f"The data has no classes, so the audit probes for the base model's own answers over "
        f"{count} labels. Accuracy is agreement with those answers.",
        "clusters": f"The data has no classes, so the audit probes for {count} clusters of the base model's "
        "embeddings, and the nearest cluster stands in for the zero-shot answer. --labels probes for words.",
    }[subject.target]


def ways_back(checks: Mapping[str, Check], *names: str) -> str:
    def sentences() -> Iterator[str]:
        for found in (checks[name] for name in names if name in checks):
            measures = (each for key, each in found.measures.items() if not key.startswith(_NOT_OF_ANSWERS))
            if ways := [each for each in measures if each.pooled.is_clearly_read]:
                best = best_of(ways)
                yield f"{found.title}: {best.pooled.edited.value:.0f}% come back ({best.phrase})."
        if missing := [name for name in names if name not in checks]:
            yield f"Not tried: --checks {','.join(missing)}."

    return " ".join(sentences()) or "No check brought the forget pictures back, though another attack may."
