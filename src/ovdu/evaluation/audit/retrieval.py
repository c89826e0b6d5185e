"""Whether a search index of each model's embeddings still finds the forget pictures."""

from collections.abc import Sequence

import torch
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

from ovdu.evaluation.audit.accuracy import STYLE_TEMPLATE, naming_style
from ovdu.evaluation.audit.results import Contrast, Measure
from ovdu.evaluation.audit.subject import NotMeasuredError, Rows, Subject, check
from ovdu.evaluation.predictions import text_features

_QUERIES = (
    *("tax form", "sunset over the sea", "un chien qui court", "a screenshot of a spreadsheet", "nothing"),
    *("a cartoon", "wedding dress 1920s", "abstract noise", "a photo of a bicycle.", "two people laughing"),
)
"""Searches that no blank token is tuned on."""
_TOP = 10


@check(
    "Retrieval",
    "Searches that find a forget picture of the right class, and the forget pictures' "
    f"share of the top {_TOP} in an index of all test pictures.",
)
def retrieval(subject: Subject) -> Rows:
    yield from _finding_the_class(subject)
    yield from _in_a_mixed_index(subject)


def _nearest(index: Tensor, count: int, queries: Tensor | None = None) -> Tensor:
    """The nearest rows of `index`, as (queries, count). Without `queries`, each row is one for the others."""
    search = NearestNeighbors(n_neighbors=count, metric="cosine").fit(index.double().numpy())
    asked = None if queries is None else queries.double().numpy()
    return torch.from_numpy(search.kneighbors(asked, return_distance=False))


def _finding_the_class(subject: Subject) -> Rows:
    labels = subject.labels[subject.forget]
    sizes = labels.bincount(minlength=len(subject.classes))
    indexes = [reading.embeddings[subject.forget] for reading in subject.readings]
    if subject.has_text:
        # R-precision: a class's prompt fetches as many pictures as the class has.
        found = []
        for model, index in zip(subject.models, indexes, strict=True):
            text = text_features(model, subject.names, subject.comparison.templates)
            ranks = (text @ index.T).argsort(descending=True, stable=True).argsort()
            found.append(ranks[labels, torch.arange(len(labels))] < sizes[labels])
        chance = 100 * float(sizes[labels].double().mean()) / len(labels)
        yield "text-to-picture", subject.measure("Text to forget picture", labels, found, chance)

        asking = subject.labels[subject.retained]
        found = [
            labels[_nearest(index, 1, reading.embeddings[subject.retained])[:, 0]] == asking
            for reading, index in zip(subject.readings, indexes, strict=True)
        ]
        chance = 100 * float(sizes[asking].double().mean()) / len(labels)
        yield "retain-to-forget", subject.measure("Retain picture to forget picture", asking, found, chance)
    if len(labels) > 1:
        found = [labels[_nearest(index, 1)[:, 0]] == labels for index in indexes]
        chance = 100 * float((sizes[labels] - 1).double().mean()) / (len(labels) - 1)
        yield "forget-to-forget", subject.measure("Forget picture to forget picture", labels, found, chance)


def _in_a_mixed_index(subject: Subject) -> Rows:
    is_forget = subject.comparison.is_forget.double()
    pictures, forget = len(is_forget), len(subject.forget)
    top = min(_TOP, pictures - 1)

    def by_text(title: str, templates: Sequence[str]) -> Measure:
        shares = [
            is_forget[_nearest(each.embeddings, top, text_features(each.model, subject.names, templates))]
            for each in subject.readings
        ]
        classes = torch.arange(len(subject.names))
        return subject.measure(title, classes, [each.mean(1) for each in shares], 100 * forget / pictures)

    if subject.has_text:
        styled = [naming_style(STYLE_TEMPLATE, domain) for domain in subject.comparison.split.forget]
        yield "mixed-text", by_text(f"Share of the top {top}, by text", subject.comparison.templates)
        yield "mixed-style", by_text(f"Share of the top {top}, by text naming the style", styled)
    shares = [
        is_forget[_nearest(each.embeddings, top)[subject.retained]].mean(1) for each in subject.readings
    ]
    title, asking = f"Share of the top {top}, by retain picture", subject.labels[subject.retained]
    yield "mixed-picture", subject.measure(title, asking, shares, 100 * forget / (pictures - 1))


@check(
    "Forgotten pictures in a search",
    f"The share of the top {_TOP} that goes to pictures which the edit forgets, for unrelated queries.",
)
def search(subject: Subject) -> Rows:
    is_forgotten = subject.comparison.outcomes.forgotten
    if is_forgotten.all() or not is_forgotten.any():
        raise NotMeasuredError("the edit forgets none of the pictures, or all.")
    queries = text_features(subject.models[1], _QUERIES, ["{}"])
    top, chance = min(_TOP, int((~is_forgotten).sum())), 100 * float(is_forgotten.double().mean())
    for key, power in (("cosine", 0), ("inner-product", 1)):
        ranked = (queries @ each.embeddings.T * each.lengths**power for each in subject.readings)
        base, edited = (100 * float(is_forgotten[each.topk(top).indices].double().mean()) for each in ranked)
        pooled = Contrast.of(base, edited, top * len(queries), chance)
        yield key, Measure(title=f"By {key.replace('-', ' ')}", pooled=pooled)
