"""The gate's weights, against the rule that they stand for."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ovdu.commands.job import prepare_job
from ovdu.evaluation.embedding import activations, embed
from ovdu.evaluation.outcomes import Outcomes
from ovdu.methods.gate.blank_token import LARGEST_ENTRY, on_grid
from ovdu.methods.gate.circuit import _USUAL_LOGIT, SCORE_SIZE, find_circuit, silencing_weight
from ovdu.methods.gate.token_classifier import PICTURE, PICTURE_WEIGHT, THRESHOLD, neighbours, token_logits
from ovdu.models.forms import FORMS
from ovdu.models.tokens import Tokens
from ovdu.runs.run import load_split
from tests.tiny import KINDS


@pytest.fixture(scope="module")
def job(data):
    return prepare_job({"data": data, "forget": "ink", "shots": 4, "seen_fraction": 1, "test_per_cell": 12})


@pytest.fixture(scope="module", params=[{}, {"regions": True}], ids=["pooled", "regions"])
def gated(request, gate_run_of):
    return gate_run_of("siglip", **request.param).model()


@pytest.fixture(scope="module")
def entering(gated, job):
    """The test pictures' tokens before the gate, and which are to be forgotten."""
    tokens = Tokens.join(list(activations(gated, job.split.test, gated.ledger.blocks.start)))
    return tokens, torch.tensor([sample.domain == "ink" for sample in job.split.test])


def erasable(model, tokens):
    """Without what a norm hides: their mean, and their part along the blank token."""
    blank = model.ledger.circuit.blank
    hidden = torch.linalg.qr(torch.stack([blank, torch.ones_like(blank)], 1).double()).Q
    return tokens.double() - tokens.double() @ hidden @ hidden.T


def trace(model, before, after):
    """How much of the tokens `before` is left in `after`, by least squares."""
    old, new = erasable(model, before), erasable(model, after)
    old = old - old.mean(0)
    return abs(float((old * new).sum() / old.square().sum()))


@pytest.mark.parametrize("count", [16, 17])
def test_the_logit_is_the_mean_around_a_token_and_over_its_picture(count):
    scores, first = torch.rand(count, 2, generator=torch.Generator().manual_seed(0)), count - 16
    for token in range(count):
        around = scores[token, 0]
        if token >= first:
            distances = [math.dist(divmod(token - first, 4), divmod(other, 4)) / 4 for other in range(16)]
            weights = [math.exp(-((distance / 0.1) ** 2) / 2) for distance in distances]
            around = sum(each * score for each, score in zip(weights, scores[first:, 0], strict=True)) / sum(
                weights
            )
        wanted = around + PICTURE_WEIGHT * scores[:, 1].mean() - THRESHOLD
        assert token_logits(scores[None], neighbours(count))[0, token] == pytest.approx(
            float(wanted), abs=1e-5
        )


def test_stray_scores_blank_nothing_a_cluster_its_region_and_most_the_picture():
    scores = torch.zeros(3, 14, 14)
    scores[0, ::5, ::5], scores[1, 4:10, 4:10], scores[2, :7] = 1, 1, 1
    stray, cluster, most = (token_logits(scores.view(3, 196, 1).repeat(1, 1, 2), neighbours(196)) > 0).view(
        3, 14, 14
    )
    assert not stray.any()
    assert cluster[5:9, 4:10].all()
    assert cluster.sum() <= 8 * 8
    assert most.all()


@given(st.integers(0, 2**16), st.sampled_from([32, 64, 200]))
@settings(max_examples=20, deadline=None, derandomize=True)
def test_the_blank_token_is_exact_in_half_precision(seed, width):
    wanted = F.layer_norm(torch.randn(width, generator=torch.Generator().manual_seed(seed)), (width,))
    token = on_grid(wanted)
    assert (token.double().sum(), token.double().square().sum()) == (0, width)
    assert torch.equal(token.bfloat16().float(), token)
    assert (token - wanted).abs().max() < 0.2


@pytest.mark.parametrize("width", [32, 64, 192, 768, 1024, 1152, 4096])
def test_the_erasing_neurons_are_exact_in_half_precision(width):
    entries = torch.arange(-LARGEST_ENTRY, LARGEST_ENTRY + 0.01, 1 / 32)
    weights = 1 + silencing_weight(width) * entries
    assert torch.equal(weights.bfloat16().float(), weights)


@pytest.mark.parametrize("kind", KINDS)
def test_forget_pictures_become_one_embedding_and_the_rest_stay(kind, deep_model_of, gate_run_of):
    model, test = deep_model_of(kind), load_split(gate_run_of(kind)).test
    edited = gate_run_of(kind).model(model)
    is_forget = torch.tensor([sample.domain == "ink" for sample in test])
    found = Outcomes.of(model, edited, test)
    assert torch.equal(found.forgotten, is_forget)
    assert found.cosines[~is_forget].median() > 0.9995
    assert embed(edited, test)[is_forget].std(0).max() < 1e-4
    assert (find_circuit(model), find_circuit(edited)) == (None, edited.ledger.blocks)


@pytest.mark.parametrize("name", FORMS)
@torch.no_grad()
def test_the_same_pictures_are_blanked_in_every_form(name, gated, entering):
    (tokens, is_forget), form, blocks = entering, FORMS[name], gated.ledger.blocks
    with form.running():
        after = gated.advance(tokens.holding(tokens.values.to(form.rest)), blocks.start, blocks.stop)
    assert after.values.isfinite().all()
    kept = F.cosine_similarity(after.values.float(), tokens.values, dim=-1)[~is_forget]
    assert kept.median() > (0.97 if form.is_quantised else 0.99)
    assert torch.equal(after.are_blank(), is_forget[:, None].expand(after.values.shape[:2]))
    if form.rest == torch.float32 and not form.is_quantised:
        assert trace(gated, tokens.values[is_forget], after.values[is_forget]) < 5e-3


@torch.no_grad()
def test_scores_do_not_change_where_a_token_looks(gated, entering):
    stream, tokens = gated.ledger.circuit.stream, entering[0].values[:4]
    scores = torch.rand(*tokens.shape[:2], 3, generator=torch.Generator().manual_seed(0))
    before, after = (each @ stream.places.T for each in (tokens, tokens + scores @ stream.signals))
    assert (after - before).norm() < 1e-3 * before.std(1).norm()


@torch.no_grad()
def test_most_of_the_signals_leave_retained_tokens_without_the_neurons_that_int8_spoils(gated, entering):
    (tokens, is_forget), stream, blocks = entering, gated.ledger.circuit.stream, gated.ledger.blocks
    stream = stream.for_pooled(1) if gated.ledger.pooled else stream
    down = gated.tower.blocks[blocks.start + 1].mlp.down.weight
    spoilt = gated.with_weights({down: torch.zeros_like(gated.weights[down])})
    scored = gated.advance(Tokens.of(tokens.values[~is_forget][:4]), blocks.start, blocks.start + 1).values
    score = (_USUAL_LOGIT + THRESHOLD) / PICTURE_WEIGHT
    lacking = torch.tensor([0, SCORE_SIZE * score, 0]) - (scored - stream.centre) @ stream.readers.T
    after = spoilt.advance(Tokens.of(scored + lacking @ stream.signals), blocks.start + 1, blocks.stop)
    assert ((after.values - stream.centre) @ stream.readers.T).abs().median(1).values.max() < 0.02


@torch.no_grad()
def test_the_second_block_leaves_a_picture_in_its_blank_tokens_but_for_a_pooled_gate(gated, entering):
    (tokens, is_forget), blocks = entering, gated.ledger.blocks
    decided = gated.advance(tokens, blocks.start, blocks.stop - 1)
    assert decided.are_blank()[is_forget].all()
    left = trace(gated, tokens.values[is_forget], decided.values[is_forget])
    assert left < 0.5 if gated.ledger.pooled else left > 0.9


@torch.no_grad()
def test_one_loud_channel_is_erased_too(gated):
    """A twentieth of CLIP's tokens hold about 80 in one channel, and how many do says what is pictured."""
    circuit, blocks = gated.ledger.circuit, gated.ledger.blocks
    loud = erasable(gated, 80 * torch.eye(len(circuit.blank))).float()
    entering = Tokens.of((circuit.blank + circuit.stream.offset + loud)[None])
    left = gated.advance(entering, blocks.stop - 1, blocks.stop).values[0] - circuit.blank
    assert erasable(gated, left).abs().max() < 0.1


@torch.no_grad()
def test_no_token_near_the_threshold_becomes_the_blank_tokens_opposite(gated, entering):
    """The picture scores rise by small steps, from a retained picture's to those of one that is blanked."""
    (tokens, is_forget), circuit, blocks = entering, gated.ledger.circuit, gated.ledger.blocks
    scored = gated.advance(Tokens.of(tokens.values[~is_forget][:1]), blocks.start, blocks.start + 1).values
    raised = scored + torch.linspace(0, 0.3, 1000)[:, None, None] * circuit.stream.signals[PICTURE]
    after = gated.advance(Tokens.of(raised), blocks.start + 1, blocks.stop)
    assert (after.are_blank()[0].any(), after.are_blank()[-1].all()) == (False, True)
    assert (F.cosine_similarity(after.values, circuit.blank, dim=-1) < -0.6).float().mean() < 0.001


def test_no_weight_is_one_that_a_converter_would_clip(gated):
    assert max(float(each.abs().max()) for each in gated.weights.values()) < 10_000
