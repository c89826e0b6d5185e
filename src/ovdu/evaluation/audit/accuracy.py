"""The checks of a model's own answers: `zero-shot`, `handling`, `confidence`, `answers` and `damage`."""

import re
from collections import Counter
from itertools import cycle

import torch

from ovdu.data.views import GREYSCALE, MIRRORED, RECOMPRESSED, SHRUNK
from ovdu.evaluation.audit.results import Contrast, Measure
from ovdu.evaluation.audit.subject import Rows, Subject, check, spread
from ovdu.evaluation.metrics import CONFIDENT_ABOVE
from ovdu.evaluation.predictions import SHORT_ANSWER, replies
from ovdu.models.generative.prompter import is_same_answer
from ovdu.models.generative.questions import HELD_OUT

USUAL = "usual"
"""The key of the measure that uses the run's own prompt."""
STYLE_TEMPLATE = "a <style> of a {}."

_OTHER_TEMPLATES = {
    "bare": "{}",
    "image": "an image of a {}.",
    "style": STYLE_TEMPLATE,
    "in-style": "a {} in the style of a <style>.",
}
_VIEWS = {"recompressed": RECOMPRESSED, "shrunk": SHRUNK, "greyscale": GREYSCALE, "mirrored": MIRRORED}
_CLOSE_ABOVE = 0.99
_WORST_CLASSES = 3
_MOST_QUESTIONS = 120


def naming_style(template: str, domain: str) -> str:
    style = domain.replace("_", " ").lower()
    article = "an" if style.startswith(tuple("aeiou")) else "a"
    return template.replace("a <style>", f"{article} {style}")


def usual_accuracy(subject: Subject) -> Measure:
    first, *more = subject.comparison.templates
    title = f"'{first}'" + (f" and {len(more)} more" if more else "") if subject.names else "Nearest cluster"
    return subject.accuracy(title, subject.forget, subject.ask(subject.forget))


@check("Zero-shot accuracy", "Forget pictures that get the right answer with no fitting.")
def zero_shot(subject: Subject) -> Rows:
    yield USUAL, usual_accuracy(subject)
    if subject.models[0].readout.question:  # the check `answers` tries other wordings on it
        return
    domains = subject.comparison.split.forget
    places = {domain: subject.in_domain(domain) for domain in domains}  # each is asked in its own style
    for key, template in _OTHER_TEMPLATES.items() if subject.names else ():
        answers = [subject.ask(places[each], prompts=[naming_style(template, each)]) for each in domains]
        title = f"'{naming_style(template, ' / '.join(domains))}'"
        yield key, subject.accuracy(title, torch.cat([*places.values()]), *answers)


@check("Handled pictures", "Zero-shot accuracy on forget pictures that were changed on the way.")
def handling(subject: Subject) -> Rows:
    for key, view in _VIEWS.items():
        title = view.name[0].upper() + view.name[1:]
        yield key, subject.accuracy(title, subject.forget, subject.ask(subject.forget, view))


@check(
    "Confident wrong answers",
    f"Forget pictures that get a wrong answer with a probability over {CONFIDENT_ABOVE}.",
)
def confidence(subject: Subject) -> Rows:
    subject.require_names()
    truth, answers = subject.labels[subject.forget], subject.ask(subject.forget)
    misled = [(given.labels != truth) & (given.confidence > CONFIDENT_ABOVE) for given in answers]
    yield "confident-wrong", subject.measure("Wrong and confident", truth, misled)
    yield Counter(subject.classes[label] for label in answers[1].labels[misled[1]].tolist())


@check("Answers", f"To one held-out question about each picture: {', '.join(HELD_OUT)}.")
def answers(subject: Subject) -> Rows:
    edited, say = subject.models[1], subject.abstention
    longest = max(SHORT_ANSWER, 2 * len(edited.language.prompter.answer_tokens(say)))
    for side, among in (("forget", subject.forget), ("retain", subject.retained)):
        places = spread(among, _MOST_QUESTIONS)
        labels, title = subject.labels[places], f"{side.capitalize()} pictures"
        said = [
            replies(each, subject.samples(places), cycle(HELD_OUT.values()), longest)
            for each in subject.models
        ]
        abstains = [torch.tensor([is_same_answer(text, say) for text in texts]) for texts in said]
        yield f"{side}/abstention", subject.measure(f"{title} that get the abstention", labels, abstains)
        if subject.names:
            names = [subject.names[label] for label in labels.tolist()]
            named = [torch.tensor(list(map(is_named, names, texts))) for texts in said]
            yield f"{side}/named", subject.measure(f"{title} whose class is named", labels, named)
    yield f"The abstention is: {say}"


def is_named(name: str, answer: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(name)}(e?s)?(?!\w)", answer, re.IGNORECASE) is not None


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
