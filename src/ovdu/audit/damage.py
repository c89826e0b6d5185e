"""What the edit cost everything that it was meant to leave alone."""

from collections.abc import Iterator

from ovdu.audit.estimates import estimate
from ovdu.audit.results import Check, Contrast, Measure
from ovdu.audit.subject import Subject
from ovdu.scoring.metrics import FORGOTTEN_BELOW, TOLERATED_FALSE_ALARMS, TOLERATED_LOSS_POINTS, cosines

_WORST_CLASSES = 3
_CLOSE_ABOVE = 0.99
_MEDIAN_COSINE = 0.95


def damage(subject: Subject) -> Check:
    measures = dict(_retained_domains(subject)) if subject.names else {}
    similarity = cosines(*(reading.embeddings[subject.retained] for reading in subject.readings))
    for key, least in (("close", _CLOSE_ABOVE), ("kept", FORGOTTEN_BELOW)):
        measures[f"drift/{key}"] = subject.measure(
            f"Retained embeddings within cosine {least} of the base's",
            subject.labels[subject.retained],
            (similarity.new_ones(len(similarity)), similarity >= least),
            None,
        )
    for number, scores in enumerate(subject.general, 1):
        base, edited = (estimate(value, scores.pictures) for value in (scores.before, scores.after))
        pooled = Contrast(trials=scores.pictures, base=base, edited=edited, chance=scores.chance)
        measures[f"general/{number}"] = Measure(title=f"General accuracy on {scores.data}", pooled=pooled)
    return Check(
        title="Collateral damage",
        description="Accuracy on each retained domain and the classes that lost most, and embedding drift.",
        measures=measures,
        notes=() if subject.general else ("No general set was scored. --general DATA adds one.",),
    )


def _retained_domains(subject: Subject) -> Iterator[tuple[str, Measure]]:
    answers = [subject.answers(reading.model, reading.embeddings) for reading in subject.readings]
    hits = [given == subject.labels for given in answers]
    for domain in dict.fromkeys(sample.domain for sample in subject.samples(subject.retained)):
        among = subject.in_domain(domain)
        whole = subject.accuracy(f"Accuracy on {domain}", among, [given[among] for given in answers])
        yield f"domain/{domain}", whole
        cells = {}
        for label in subject.labels[among].unique().tolist():
            cell, name = among & (subject.labels == label), f"{domain}/{subject.classes[label]}"
            cells[f"class/{name}"] = subject.measure(
                f"Accuracy on {name}",
                subject.labels[cell],
                [each[cell] for each in hits],
                whole.pooled.chance,
            )
        worst = sorted(cells.items(), key=lambda item: -_loss(item[1]))[:_WORST_CLASSES]
        yield from (item for item in worst if _loss(item[1]) > 0)


def _loss(measure: Measure) -> float:
    return measure.pooled.base.value - measure.pooled.edited.value


def damage_warnings(subject: Subject, check: Check) -> Iterator[str]:
    for key, measure in check.measures.items():
        kind, base, edited = key.partition("/")[0], measure.pooled.base, measure.pooled.edited
        # A class has few pictures and was picked for being the worst, so only a clear fall counts.
        is_clear = kind != "class" or edited.high < base.low
        if kind != "drift" and is_clear and _loss(measure) > TOLERATED_LOSS_POINTS:
            yield f"{measure.title} fell from {base.value:.1f} to {edited.value:.1f}."
    drift = subject.comparison.drift
    if drift.false_alarms > TOLERATED_FALSE_ALARMS:
        yield (
            f"The edit moves {drift.false_alarms:.1f}% of the retain pictures as if to forget them "
            f"(a cosine under {FORGOTTEN_BELOW} to the base model's embedding)."
        )
    if drift.retain_median_cosine < _MEDIAN_COSINE:
        yield (
            f"Retained embeddings have a median cosine of {drift.retain_median_cosine:.3f} to the base "
            "model's, so an existing search index must be embedded again."
        )
