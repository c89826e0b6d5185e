"""The domain's classifier and its vocabulary, where each style has an axis of its own."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import ovdu
from ovdu.data.builtin import KINDS
from ovdu.domain import classifier
from ovdu.domain import vocabulary as module
from ovdu.domain.classifier import Classifier, Domain
from ovdu.domain.sorting import score_pictures
from ovdu.domain.vocabulary import STYLES, Vocabulary, Words, require_known_script

NAMES = list(STYLES)
DRAWN, WIDTH = len(NAMES), len(NAMES) + 30
SYNONYMS = {"radiograph": "x-ray"} | {phrase: name for name, own in STYLES.items() for phrase in own}


def axis(name):
    return torch.eye(WIDTH)[NAMES.index(SYNONYMS[name]) if name in SYNONYMS else DRAWN + 1 + (name == "lego")]


@pytest.fixture(autouse=True)
def _text_tower():
    with patch.object(module, "phrase_embeddings", lambda _, each: 0.3 * torch.stack(list(map(axis, each)))):
        yield


def pictures(name, count=40, seed=0):
    """All but photos also share an axis, as drawings of every style do."""
    noise = 0.04 * torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))
    return F.normalize(0.3 * axis(name) + (name != "photo") * 0.3 * torch.eye(WIDTH)[DRAWN] + noise + 0.1)


def test_the_fit_minimises_the_weighted_logistic_loss():
    generator = torch.Generator().manual_seed(0)
    groups = [
        (torch.randn(count, 3, generator=generator) + weight, weight) for count, weight in ((5, 1), (9, -0.5))
    ]
    fitted = Classifier.fit(groups, inverse_penalty=7)
    weight, bias = fitted.weight.requires_grad_(), fitted.bias.requires_grad_()
    loss = weight.square().sum() / (2 * 7)
    for rows, total in groups:
        for row in rows:
            loss = loss + abs(total) / len(rows) * F.softplus(
                (row @ weight + bias) * (-1 if total > 0 else 1)
            )
    assert all(each.abs().max() < 1e-3 for each in torch.autograd.grad(loss, (weight, bias)))


def test_a_style_that_was_never_shown_stays_where_plain_regression_takes_it():
    cartoons, photos, sketches = map(pictures, ("cartoon", "photo", "sketch"))
    ours = Domain.of(Vocabulary.of(None), cartoons, photos).fit(cartoons, cartoons, photos, photos[:0], 1)
    plain = Classifier.fit([(cartoons, 1), (photos, -1)])
    assert (ours.logits(pictures("cartoon", seed=1)) > 0).all()
    assert (plain.logits(sketches) > 0).float().mean() > 0.5
    assert (ours.logits(sketches) > 0).float().mean() < 0.1


def test_a_lower_false_positive_rate_raises_the_threshold():
    cartoons, photos = pictures("cartoon"), pictures("photo")
    domain = Domain.of(Vocabulary.of(None), cartoons, photos)
    low, high = (domain.fit(cartoons, cartoons, photos, photos[:0], rate) for rate in (0.1, 10))
    assert (low.logits(photos) < high.logits(photos)).all()


def test_a_wide_domain_gets_a_wider_margin():
    cartoons, photos, vocabulary = pictures("cartoon"), pictures("photo"), Vocabulary.of(None)
    wide = Domain.of(vocabulary, cartoons, photos, {"cartoon", "painting", "sketch"})
    with patch.object(classifier, "_WIDE_FROM", 4):
        narrow = wide.fit(cartoons, cartoons, photos, photos[:0], 1)
    assert wide.fit(cartoons, cartoons, photos, photos[:0], 1).bias > narrow.bias + 0.5


def test_the_styles_are_counted_and_a_stray_one_does_not_join_the_domain():
    forget = torch.cat([pictures("x-ray", 30), pictures("CT scan", 14), pictures("labelled diagram", 2)])
    domain = Domain.of(Vocabulary.of(None), forget, pictures("photo"))
    assert str(domain.styles) == "To forget: 30 x-ray, 14 CT scan, 2 labelled diagram. To retain: 40 photo."
    assert (domain.styles.go, domain.kinds) == (("x-ray", "CT scan"), ("x-rays",))
    assert len(domain.styles.stay) == 5
    assert not set(domain.styles.stay) & set(domain.styles.forget)


def test_forgetting_photos_takes_every_kind_of_built_in_photo_and_no_other():
    assert {kind.style for kind in KINDS.values()} <= STYLES.keys()
    kinds = Domain.of(Vocabulary.of(None), pictures("photo"), pictures("sketch")).kinds
    assert kinds == ("photographs", "product shots", "dark", "blurred", "greyscale photos", "sepia photos")


def test_forgetting_one_kind_of_photo_spares_the_plain_ones():
    domain = Domain.of(Vocabulary.of(None), pictures("sepia photo"), pictures("sketch"))
    assert (
        domain.kinds,
        "photo" in Domain.of(domain.vocabulary, *map(pictures, ("sepia photo", "photo"))).meant,
    ) == (("sepia photos",), False)


def test_a_word_for_what_must_stay_is_named_on_neither_side():
    forget = torch.cat([pictures("cartoon", 14), pictures("lego", 6)])
    styles = Domain.of(
        Vocabulary.of(None, ["cartoon", "lego"]), forget, pictures("photo"), {"cartoon"}
    ).styles
    assert "lego" in styles.forget
    assert "lego" not in (*styles.go, *styles.stay)


def test_a_gate_of_regions_claims_to_keep_only_styles_that_it_has_pictures_of():
    styles = Domain.of(Vocabulary.of(None), pictures("x-ray"), pictures("photo"), restyles=False).styles
    assert set(styles.stay) <= {kind.style for kind in KINDS.values()}


def test_a_style_that_a_reviewer_moved_is_no_longer_what_the_words_mean():
    retain = torch.cat([pictures("photo"), pictures("CT scan")])
    domain = Domain.of(Vocabulary.of(None), pictures("x-ray"), retain, {"x-ray", "CT scan", "MRI scan"})
    assert domain.meant == {"x-ray", "MRI scan"}


@pytest.mark.parametrize(
    ("describe", "unlike", "meant", "spared"),
    [
        ("Artwork", "photo", {"oil painting", "anime", "doodle"}, {"photo", "diagram"}),
        ("cartoons", "photo", {"cartoon", "clip art"}, {"sketch", "painting"}),
        ("X-Rays", "photo", {"x-ray"}, {"CT scan", "labelled diagram"}),
        ("radiograph", "photo", {"x-ray", "radiograph"}, {"CT scan"}),
        ("art", "cartoon", {"oil painting", "sketch"}, {"clip art"}),
        ("sepia photo", "photo", {"sepia photo"}, {"photo", "black and white photo"}),
        ("line drawing", "sketch", {"line drawing"}, {"sketch", "doodle"}),
        ("lego", "photo", {"lego"}, set(STYLES)),
    ],
)
def test_wide_words_mean_families_and_narrow_ones_one_style(describe, unlike, meant, spared):
    found = Vocabulary.of(None, [describe, unlike]).meant_by(None, [describe], [unlike])
    assert meant <= found
    assert not spared & found


def scores(embeddings, *describe):
    vocabulary = Vocabulary.of(None, describe)
    meant = vocabulary.meant_by(None, describe, ["photo"])
    return score_pictures(vocabulary, meant, embeddings, torch.zeros(len(embeddings)))


def test_the_sort_swallows_no_neighbour_and_each_further_word_adds_its_own_style():
    names = "cartoon", "oil painting", "sketch", "photo"
    folder = torch.cat([pictures(name, seed=seed) for seed, name in enumerate(names)])
    for count in (1, 2, 3):
        assert torch.equal(scores(folder, *names[:count]) >= 0, torch.arange(160) < 40 * count)


def test_the_classifier_mends_a_picture_that_the_words_misname():
    folder = torch.cat([pictures("cartoon"), pictures("photo")])
    folder[0] += 0.52 * (axis("logo") - axis("cartoon")) * (folder[0] @ (axis("cartoon") - axis("logo")))
    assert Vocabulary.of(None).name(folder[:1]) == ["logo"]
    assert scores(folder, "cartoon")[0] > 0


def test_words_in_a_script_that_the_tokenizer_lacks_are_refused(model):
    require_known_script(model, Words(describe=("café sign", "line drawing")))
    with pytest.raises(ovdu.OvduError, match=r"cannot read '线稿'.*English"):
        require_known_script(model, Words(describe=("线稿",)))
