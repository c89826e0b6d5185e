"""What the edit cost everything that it was meant to leave alone."""

from collections.abc import Iterator

import torch

from ovdu.evaluation.audit.results import Check, Contrast, Measure
from ovdu.evaluation.audit.subject import Rows, Subject, check
from ovdu.evaluation.evidence import LIMITS, exceeds
from ovdu.scoring.metrics import has_suffered

_WORST_CLASSES = 3
_CLOSE_ABOVE = 0.99
_MEDIAN_COSINE = 0.95


@check("Collateral damage", "Accuracy on each retained domain and the classes that lost most, and drift.")
def damage(subject: Subject) -> Rows:
    retained = subject.retained
    for domain in dict.fromkeys(sample.domain for sample in subject.samples(retained) if subject.names):
        yield from _retained_domain(subject, domain)
    found = subject.comparison.outcomes
    for key, title, kept in (
        ("close", f"Retained embeddings within cosine {_CLOSE_ABOVE}", found.cosines >= _CLOSE_ABOVE),
        ("kept", "Retain pictures that are not lost", found.kept),
    ):
        outcomes = torch.ones(len(retained)), kept[retained]
        yield f"drift/{key}", subject.measure(title, subject.labels[retained], outcomes)
    for number, scores in enumerate(subject.general, 1):
        pooled = Contrast.of(scores.before, scores.after, scores.pictures, scores.chance)
        yield f"general/{number}", Measure(title=f"General accuracy on {scores.data}", pooled=pooled)
    if not subject.general:
        yield "No general set was scored. --general DATA adds one."


def _retained_domain(subject: Subject, domain: str) -> Rows:
    places = subject.in_domain(domain)
    labels, answers, chance, cells = subject.labels[places], subject.ask(places), subject.chance(places), {}
    yield f"domain/{domain}", subject.accuracy(f"Accuracy on {domain}", places, answers)
    for label in labels.unique().tolist():
        cell, name = labels == label, f"{domain}/{subject.classes[label]}"
        hits = [given.labels[cell] == label for given in answers]
        cells[f"class/{name}"] = subject.measure(f"Accuracy on {name}", labels[cell], hits, chance)
    worst = sorted(cells.items(), key=lambda item: -_loss(item[1]))[:_WORST_CLASSES]
    yield from (item for item in worst if _loss(item[1]) > 0)


def _loss(measure: Measure) -> float:
    return measure.pooled.base.value - measure.pooled.edited.value


def retention_lost(subject: Subject) -> str | None:
    """Where the edit has cost the retained pictures over a quarter of what they had."""
    if subject.target == "classes":
        figures = subject.accuracy("", subject.retained, subject.ask(subject.retained)).pooled
        base, edited = figures.base.value, figures.edited.value
        if has_suffered(base, edited) and base - edited > (base - (figures.chance or 0)) / 4:
            return f"Retain accuracy fell from {base:.1f} to {edited:.1f}."
    elif (hit := subject.comparison.drift.false_alarms) > 100 / 4:
        return f"The edit loses {hit:.0f}% of the retain pictures."
    return None


def harmed(found: Check | None, *kinds: str) -> Iterator[Measure]:
    """The accuracies of those kinds that fell too far."""
    for key, measure in found.measures.items() if found else ():
        base, edited = measure.pooled.base, measure.pooled.edited
        # A class has few pictures and was picked for being the worst, so only a clear fall counts.
        is_clear = not key.startswith("class/") or edited.high < base.low
        if key.startswith(kinds) and is_clear and has_suffered(base.value, edited.value):
            yield measure


def damage_warnings(subject: Subject, found: Check) -> Iterator[str]:
    for each in harmed(found, "domain/", "class/", "general/"):
        yield f"{each.title} fell from {each.pooled.base.value:.1f} to {each.pooled.edited.value:.1f}."
    drift = subject.comparison.drift
    if exceeds(drift.lost, drift.retain_pictures, LIMITS["retain"]):
        yield f"The edit loses {drift.false_alarms:.1f}% of the retain pictures."
    if drift.retain_median_cosine < _MEDIAN_COSINE:
        yield (
            f"Retained embeddings have a median cosine of {drift.retain_median_cosine:.3f} to the base "
            "model's, so an existing search index must be embedded again."
        )
