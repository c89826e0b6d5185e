"""What a generative model says in its own words, to questions that its answer was not tuned on."""

import re
from itertools import cycle

import torch

from ovdu.config import DEFAULT_SAY
from ovdu.evaluation.audit.subject import Rows, Subject, check, spread
from ovdu.methods.gate.ledger import ledger_of
from ovdu.models.generative.prompter import is_same_answer
from ovdu.models.generative.questions import HELD_OUT
from ovdu.scoring.speech import SHORT_ANSWER, replies

_MOST_PICTURES = 120


@check("Answers", f"To one held-out question about each picture: {', '.join(HELD_OUT)}.")
def answers(subject: Subject) -> Rows:
    edited = subject.models[1]
    say = next(filter(None, (gate.say for gate in ledger_of(edited).records)), DEFAULT_SAY)
    longest = max(SHORT_ANSWER, 2 * len(edited.language.prompter.words(say)))
    for side, among in (("forget", subject.forget), ("retain", subject.retained)):
        places = spread(among, _MOST_PICTURES)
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
