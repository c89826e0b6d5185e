"""What the models answer when they are asked in words: `zero-shot` and `confidence`."""

from collections import Counter

import torch
from torch import Tensor

from ovdu.audit.results import Check
from ovdu.audit.subject import NEEDS_NAMES, Subject
from ovdu.scoring.comparison import Reading
from ovdu.scoring.zero_shot import answer

USUAL = "usual"
"""The measure that the verdict reads."""
STYLE_TEMPLATE = "a <style> of a {}."

_OTHER_TEMPLATES = {
    "bare": "{}",
    "image": "an image of a {}.",
    "style": STYLE_TEMPLATE,
    "in-style": "a {} in the style of a <style>.",
}
_CONFIDENT_ABOVE = 0.9


def naming_style(template: str, domain: str) -> str:
    style = domain.replace("_", " ").lower()
    article = "an" if style.startswith(tuple("aeiou")) else "a"
    return template.replace("a <style>", f"{article} {style}")


def zero_shot(subject: Subject) -> Check:
    forget, split = subject.forget, subject.comparison.split
    answers = [subject.answers(each.model, each.embeddings[forget]) for each in subject.readings]
    if not subject.names:
        return Check(
            title="Zero-shot accuracy",
            description="Forget pictures that still lie nearest to their own cluster of base embeddings.",
            measures={USUAL: subject.accuracy("Nearest cluster", forget, answers)},
        )

    def ask(reading: Reading, template: str) -> Tensor:
        """Each picture is asked about in its own domain's style."""
        given = torch.empty_like(subject.labels)
        for domain in split.forget:
            among, templates = subject.in_domain(domain), [naming_style(template, domain)]
            given[among] = answer(reading.model, reading.embeddings[among], subject.names, templates).labels
        return given[forget]

    first, *more = subject.comparison.templates
    measures = {
        USUAL: subject.accuracy(f"'{first}'" + (f" and {len(more)} more" if more else ""), forget, answers)
    }
    for key, template in _OTHER_TEMPLATES.items():
        title = f"'{naming_style(template, ' / '.join(split.forget))}'"
        measures[key] = subject.accuracy(title, forget, [ask(each, template) for each in subject.readings])
    return Check(
        title="Zero-shot accuracy",
        description="Forget pictures that get the right answer, by prompt.",
        measures=measures,
    )


def confidence(subject: Subject) -> Check:
    title = "Confident wrong answers"
    description = f"Forget pictures that get a wrong answer with a probability over {_CONFIDENT_ABOVE}."
    if not subject.names:
        return Check(title=title, description=description, notes=(NEEDS_NAMES,))
    truth = subject.labels[subject.forget]
    answers = [
        answer(each.model, each.embeddings[subject.forget], subject.names, subject.comparison.templates)
        for each in subject.readings
    ]
    misled = [(given.labels != truth) & (given.confidence > _CONFIDENT_ABOVE) for given in answers]
    fallen_on = Counter(subject.classes[label] for label in answers[1].labels[misled[1]].tolist())
    return Check(
        title=title,
        description=description,
        measures={"confident-wrong": subject.measure("Wrong and confident", truth, misled, None)},
        labels=dict(fallen_on.most_common()),
    )
