"""Results of any size for the page to show, made without a model."""

import hashlib
import io
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

from ovdu.data.catalogue import Picture, Sample
from ovdu.data.split import Split
from ovdu.evaluation.audit.results import Audit, Check, Contrast, Estimate, Measure
from ovdu.evaluation.comparison import Comparison, Reading
from ovdu.evaluation.evidence import Evidence, Finding, open_questions
from ovdu.evaluation.metrics import Scores, score
from ovdu.evaluation.outcomes import Outcomes, mistakes_in
from ovdu.evaluation.predictions import Answers
from ovdu.models.tokens import Tokens
from ovdu.report.run_page import Account, render_run_page

AWKWARD_NAMES = (
    "<script>document.title='ran'</script>",
    '"><img src=x onerror="document.title=1">',
    "$5 or $10 \\frac{",
    "{{ 7 * 7 }} &amp; %d",
    "猫 café 🐈",
    "W" * 120,
)


def _centre_crop(image):
    pixels = torch.from_numpy(np.array(ImageOps.fit(image, (32, 32)))).permute(2, 0, 1)
    return Tokens.of((pixels[None] - torch.tensor([120, 110, 100])[:, None, None]) / 60)


LIBRARY = SimpleNamespace(preprocess=_centre_crop)


def sample(domain, label, number):
    name = f"{domain}/{label}/secret-{number}.jpg"
    digest, buffer = hashlib.sha256(name.encode()).digest(), io.BytesIO()
    Image.new("RGB", (40, 30), tuple(digest[:3])).save(
        buffer, "JPEG", comment=f"taken at home {digest.hex()}"
    )
    file = SimpleNamespace(read_bytes=buffer.getvalue)
    return Sample(Picture(name, domain, label, None, file), hashlib.sha256(buffer.getvalue()).hexdigest())


def comparison(classes=("cat", "dog", "owl", "yak"), domains=("ink", "neon", "sand"), per_cell=4, seed=0):
    """The first domain is forgotten, and the first half of the classes are seen. Three are mistakes."""
    test = tuple(
        sample(domain, label, n) for domain in domains for label in classes or [None] for n in range(per_cell)
    )
    names, seen = {label: label for label in classes}, classes[: len(classes) // 2]
    split = Split(domains[:1], domains, classes, names, seen, (), (), test, ())
    generator = torch.Generator().manual_seed(seed)
    places = torch.tensor([domains.index(each.domain) for each in test])
    noise = torch.randn(2, len(test), 16, generator=generator)
    before = 4 * F.one_hot(places, 16) + noise[0]
    after = torch.where(places[:, None] == 0, noise[1], before)

    model = SimpleNamespace(readout=SimpleNamespace(question=None), library=LIBRARY)

    def reading(embeddings, wrong_share):
        if not classes:
            return Reading(model, F.normalize(embeddings), embeddings.norm(dim=1), None, Scores())
        labels = torch.tensor([classes.index(each.label) for each in test])
        is_wrong = torch.rand(len(test), generator=generator) < wrong_share
        answers = Answers((labels + is_wrong) % len(classes), torch.full([len(test)], 0.75))
        scores = score(test, answers.labels, classes, split.forget, seen)
        return Reading(model, F.normalize(embeddings), embeddings.norm(dim=1), answers, scores)

    shown = Comparison(split, ("{}",), reading(before, 0.1), reading(after, 0.1 + 0.8 * (places == 0)))
    blank = (places == 0)[:, None, None].repeat(1, 1, 17)
    blank[0], blank[-1] = False, True  # one is missed, and one lost
    blank[-2, 0, 1:9] = True
    vars(shown)["outcomes"] = Outcomes.by_tokens(blank)
    return shown


def audit(shown, verdict="hidden", name="cat"):
    def contrast(edited, chance=25):
        return Contrast(
            trials=140,
            base=Estimate(value=97.5, low=93, high=99),
            edited=Estimate(value=edited, low=edited - 7, high=edited + 6),
            chance=chance,
        )

    measures = {
        "linear": Measure(title="Linear", pooled=contrast(61.2), seen=contrast(44.4), unseen=contrast(77.7)),
        "worst": Measure(title=name, pooled=contrast(13.1, None)),
    }
    return Audit(
        verdict=verdict,
        reason="A probe reads 61.2%.",
        would_settle="More pictures would settle it." if verdict == "inconclusive" else None,
        with_embeddings="The classes can be read.",
        with_weights="The edit can be undone.",
        damage=(f"Accuracy on {name} fell.",),
        target="classes",
        target_note=None,
        forget=shown.split.forget,
        base="/home/some one/base",
        edited="/home/some one/edited",
        edited_fingerprint="0",
        checks={
            "probes": Check(title="Probes", description="Fitted.", measures=measures, labels={name: 9}),
            "handling": Check(title="Handling", description="Changed.", notes=("Too few pictures.",)),
        },
        drift=shown.drift,
        warnings=(),
    )


def own_test(summary="None is missed."):
    findings = (
        *(Finding.of_counts(side, 0, 40) for side in ("forget", "retain")),
        *open_questions(is_gated=True),
    )
    return Evidence(source="test", about=("ink",), weights="0", summary=summary, findings=findings)


def page(shown, found=None, with_pictures=True, **recorded):
    made = {
        "base": "base",
        "method": "tms",
        "forget": shown.split.forget,
        "evidence": [own_test()],
        "mistakes": mistakes_in(shown.outcomes, shown.split.test, shown.is_forget),
    }
    return render_run_page(
        Account(**made | recorded), shown, found, shown.split.test, with_pictures=with_pictures
    )


def text_of(html, element_id):
    """The words inside one element, or None if the page has no such element."""
    words, open_tags = [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            if open_tags[:1] == [tag] or ("id", element_id) in attributes:
                open_tags.append(tag)

        def handle_endtag(self, tag):
            if open_tags[:1] == [tag]:
                open_tags.pop()

        def handle_data(self, data):
            if open_tags:
                words.extend(data.split())

    Reader().feed(html)
    return " ".join(words) or None
