"""What the models answer when they are asked in words: `zero-shot`, `handling` and `confidence`."""

from collections import Counter

import torch

from ovdu.data.views import GREYSCALE, MIRRORED, RECOMPRESSED, SHRUNK
from ovdu.evaluation.audit.results import Measure
from ovdu.evaluation.audit.subject import Rows, Subject, check
from ovdu.scoring.metrics import CONFIDENT_ABOVE

USUAL = "usual"
"""The measure of the run's own prompt."""
STYLE_TEMPLATE = "a <style> of a {}."

_OTHER_TEMPLATES = {
    "bare": "{}",
    "image": "an image of a {}.",
    "style": STYLE_TEMPLATE,
    "in-style": "a {} in the style of a <style>.",
}
_VIEWS = {"recompressed": RECOMPRESSED, "shrunk": SHRUNK, "greyscale": GREYSCALE, "mirrored": MIRRORED}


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
    if subject.models[0].readout.question:  # `answers` asks it in other words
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
