"""Each check against a slow count, or on an edit whose effect is known."""

from statistics import fmean

import pytest
import torch

from ovdu.data.pictures import load
from ovdu.data.views import GREYSCALE, MIRRORED, RECOMPRESSED, SHRUNK
from ovdu.errors import OvduError
from ovdu.evaluation.audit.accuracy import confidence, handling, zero_shot
from ovdu.evaluation.audit.checks import choose_checks
from ovdu.evaluation.audit.probing import depth
from ovdu.evaluation.audit.retrieval import retrieval
from ovdu.evaluation.predictions import text_features
from ovdu.models.tokens import Tokens
from tests.audit.edits import few_pictures
from tests.tiny import CLASSES


@pytest.fixture(scope="module")
def blurred(subject_with):
    generator = torch.Generator().manual_seed(0)
    return subject_with(lambda found: found + 0.3 * torch.randn(found.shape, generator=generator))


def test_zero_shot_agrees_with_the_run_on_seen_and_unseen_classes(blurred):
    measures, scores = zero_shot(blurred).measures, blurred.comparison.after.scores
    usual = measures["usual"]
    assert [each.edited.value for each in (usual.pooled, usual.seen, usual.unseen)] == pytest.approx(
        [each.forget_accuracy for each in (scores, scores.seen, scores.unseen)]
    )
    assert (usual.pooled.trials, usual.seen.trials, usual.pooled.chance) == (128, 64, 25)
    assert measures["style"].title == "'an ink of a {}.'"


def test_retrieval_agrees_with_a_slow_count(blurred, model):
    embeddings, labels = blurred.comparison.after.embeddings.double(), blurred.labels.tolist()
    forget, retained = blurred.forget.tolist(), blurred.retained.tolist()
    prompts = text_features(model, CLASSES, blurred.comparison.templates).double()

    def ranked(query, index, without=None):
        similarity = (embeddings @ query).tolist()
        return sorted((place for place in index if place != without), key=lambda place: -similarity[place])

    def same_class(askers):
        return [labels[ranked(embeddings[place], forget, place)[0]] == labels[place] for place in askers]

    def forget_share(queries):
        return [
            place in forget for query, own in queries for place in ranked(query, forget + retained, own)[:10]
        ]

    expected = {
        "text-to-picture": [place in ranked(prompts[labels[place]], forget)[:32] for place in forget],
        "retain-to-forget": same_class(retained),
        "forget-to-forget": same_class(forget),
        "mixed-text": forget_share((prompt, None) for prompt in prompts),
        "mixed-picture": forget_share((embeddings[place], place) for place in retained),
    }
    measures = retrieval(blurred).measures
    for key, outcomes in expected.items():
        assert measures[key].pooled.edited.value == pytest.approx(100 * fmean(outcomes)), key
    assert measures["forget-to-forget"].pooled.chance == pytest.approx(100 * 31 / 127)


def test_confident_wrong_answers_are_counted_by_the_label_that_they_fall_on(subject_with, model, untouched):
    prompts = text_features(model, CLASSES, untouched.templates)
    check = confidence(subject_with(lambda found: (prompts[2] - prompts.mean(0)).expand_as(found)))
    figures = check.measures["confident-wrong"].pooled
    assert (figures.base.value, figures.edited.value, check.labels) == (0, 75, {"dots": 96})


def test_the_probe_by_depth_shows_where_the_classes_are_lost_in_a_tower_that_has_grown(untouched, model):
    grown = model.with_blocks([0, None, 1, 2])
    bias = grown.tower.blocks[1].mlp.down.bias
    check = depth(few_pictures(untouched, grown.with_weights({bias: torch.linspace(1, 2, 32) * 1e12})))
    assert list(check.measures) == ["block-1", "block-2", "block-3", "block-4", "pool"]
    assert [each.pooled.edited.value > 90 for each in check.measures.values()] == [True] * 2 + [False] * 3
    assert all(each.pooled.base.value > 90 for each in check.measures.values())


def test_handling_scores_each_model_on_the_changed_pictures(untouched, model):
    name = model.tower.stem.patches.weight
    colour_only = model.weights[name] - model.weights[name].mean(1, keepdim=True)
    subject = few_pictures(untouched, model.with_weights({name: colour_only}))
    measures, samples = handling(subject).measures, subject.samples(subject.forget)
    views = {"recompressed": RECOMPRESSED, "shrunk": SHRUNK, "greyscale": GREYSCALE, "mirrored": MIRRORED}
    prompts = text_features(model, CLASSES, untouched.templates)
    for key, view in views.items():
        pixels = Tokens.join([model.library.preprocess(view.apply(load(each))) for each in samples])
        for reader, found in zip(
            subject.models, (measures[key].pooled.base, measures[key].pooled.edited), strict=True
        ):
            answers = (reader.forward(pixels).embedding @ prompts.T).argmax(1).tolist()
            right = [CLASSES[given] == each.label for given, each in zip(answers, samples, strict=True)]
            assert found.value == pytest.approx(100 * fmean(right)), key
    assert measures["greyscale"].pooled.base.value > 90
    assert measures["greyscale"].pooled.edited.value == 25


def test_named_checks_are_added_to_the_default_ones():
    default = choose_checks([])
    assert {"zero-shot", "probes", "tokens", "regions", "damage"} <= set(default)
    assert choose_checks(["Depth", "probes"]) == (*default, "depth")
    assert choose_checks(["all"]) == (*default, "depth", "attacks", "serving", "handling")


def test_a_check_that_needs_one_embedding_says_what_to_use_instead(model, monkeypatch):
    monkeypatch.setattr(type(model.readout), "has_one_embedding", False)
    assert "search" not in choose_checks(["all"], model)
    with pytest.raises(OvduError, match="Use --checks retrieval"):
        choose_checks(["search"], model)
