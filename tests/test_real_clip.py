"""OpenAI's ViT-B/16, the paper's backbone, through both libraries."""

import re

import open_clip
import pytest
import torch
from torch.testing import assert_close
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor, CLIPTokenizer

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.config import DEFAULT_TEMPLATE
from ovdu.data.source import Source, read_catalogue
from ovdu.data.split import draw_test
from ovdu.evaluation.audit.probing import probe
from ovdu.evaluation.embedding import embed, embed_with_each
from ovdu.evaluation.predictions import text_features
from ovdu.methods.distil.pairs import grey_picture
from ovdu.models.forms import FORMS
from ovdu.models.tokens import Tokens
from tests.plain import load_plain, neutral_share
from tests.real import CLASSES, PROBE_LABELS, SETTINGS, SPLIT, demo_pictures, line_drawing_tokens, workspace

pytestmark = pytest.mark.real_model

_TO_TRANSFORMERS = {
    r"^visual.conv1": "vision_model.embeddings.patch_embedding",
    r"^visual.class_embedding": "vision_model.embeddings.class_embedding",
    r"^visual.positional_embedding": "vision_model.embeddings.position_embedding.weight",
    r"^visual.ln_pre": "vision_model.pre_layrnorm",
    r"^visual.ln_post": "vision_model.post_layernorm",
    r"^visual.transformer.resblocks": "vision_model.encoder.layers",
    r"^token_embedding": "text_model.embeddings.token_embedding",
    r"^positional_embedding": "text_model.embeddings.position_embedding.weight",
    r"^ln_final": "text_model.final_layer_norm",
    r"^transformer.resblocks": "text_model.encoder.layers",
    r"\.ln_": ".layer_norm",
    r"\.attn\.": ".self_attn.",
    r"\.c_fc": ".fc1",
    r"\.c_proj": ".fc2",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, few_built_in_pictures):
    with workspace(tmp_path_factory.mktemp("real")) as folder:
        yield folder


@pytest.fixture(scope="module")
def base():
    return ovdu.load_model("open_clip:ViT-B-16/openai", device="cpu")


@pytest.fixture(scope="module")
def samples(folder):
    return draw_test(read_catalogue(Source.of(folder / "pictures")), per_cell=1)[0][::3]


def write_for_transformers(base, folder):
    """The same weights under transformers' names, with open_clip's own vocabulary."""
    state = dict(base.library.native.state_dict())
    state["visual_projection.weight"] = state.pop("visual.proj").T.contiguous()
    state["text_projection.weight"] = state.pop("text_projection").T.contiguous()
    for name in [name for name in state if ".in_proj_" in name]:
        for role, part in zip("qkv", state.pop(name).chunk(3), strict=True):
            state[name.replace("in_proj_", f"{role}_proj.")] = part.clone()
    for pattern, replacement in _TO_TRANSFORMERS.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    with torch.device("meta"):
        model = CLIPModel(CLIPConfig(vision_config={"patch_size": 16}))
    model.load_state_dict(state, assign=True)
    model.save_pretrained(folder)

    theirs = open_clip.SimpleTokenizer()
    words = {re.sub(r"<(start|end)_of_text>", r"<|\1oftext|>", word): i for word, i in theirs.encoder.items()}
    tokenizer = CLIPTokenizer(words, list(theirs.bpe_ranks), model_max_length=77)
    CLIPProcessor(CLIPImageProcessor(), tokenizer).save_pretrained(folder)
    return folder


def test_tms_forgets_line_drawings_and_open_clip_alone_runs_the_export(base, samples, folder):
    run = ovdu.unlearn(folder / "pictures", out=folder / "run", model=base, method="tms", **SETTINGS | SPLIT)
    assert run.before.forget_accuracy >= 75
    assert run.after.forget_accuracy <= run.before.forget_accuracy / 2
    assert run.after.retain_accuracy >= 75
    edited = embed(ovdu.load_model(run.folder, device="cpu"), samples)
    with torch.no_grad():
        assert_close(load_plain(run.folder / "model").embed(samples), edited, atol=1e-4, rtol=0)


def test_distil_forgets_line_drawings_of_a_class_that_it_never_saw(base, folder):
    split = {"seen": CLASSES[:2], "shots": 4, "test_per_cell": 3, "validation_per_cell": 0}
    brief = {"method": "distil", "pictures": 40, "steps": 250}
    job = prepare_job({"data": folder / "pictures", "forget": "line_drawing", **split, **brief})
    edited = job.method(base, job.train, job.validation, job.method_settings).apply(base)
    unseen = [each for each in job.split.test if each.label == CLASSES[2]]
    is_forget = torch.tensor([each.domain == "line_drawing" for each in unseen])
    before, after = embed_with_each([base, edited], unseen)
    cosines, grey = (before * after).sum(1), embed(base, [grey_picture()])[0]
    assert cosines[is_forget].max() < 0.8
    assert (after @ grey)[is_forget].min() > 0.85
    assert cosines[~is_forget].median() > 0.98


def test_the_same_weights_in_transformers_give_the_same_embeddings(base, samples, folder):
    """transformers' CLIP runs QuickGELU, so this also holds open_clip's to the right activation."""
    model = ovdu.load_model(write_for_transformers(base, folder / "transformers"), device="cpu")
    assert model.library.name == "transformers"
    assert_close(embed(model, samples), embed(base, samples), atol=1e-4, rtol=0)
    assert_close(
        *(text_features(each, CLASSES, [DEFAULT_TEMPLATE]) for each in (model, base)), atol=1e-4, rtol=0
    )


@pytest.fixture(scope="module")
def gated(base, folder):
    """A gate on line drawings, and the tokens that enter it for 140 of them."""
    split = {"seen_fraction": 1, "shots": 2, "test_per_cell": "all", "validation_per_cell": 0}
    job = prepare_job({"data": demo_pictures(), "forget": "line_drawing", "augment": False, **split})
    model = job.method(base, job.train, job.validation, job.method_settings).apply(base)
    return model, line_drawing_tokens(base, model.ledger.blocks.start)


def best_probe(features):
    return max(float(hits.float().mean()) for hits in probe(features, PROBE_LABELS).values())


@pytest.mark.parametrize("form", ["fp32", "fp16-products"])
@torch.no_grad()
def test_no_probe_reads_the_class_of_140_blanked_pictures(form, gated):
    (model, entering), blocks = gated, gated[0].ledger.blocks
    with FORMS[form].running():
        blank = Tokens.join([model.advance(each, blocks.start, blocks.stop) for each in entering.split(10)])
        embeddings = model.forward(blank, blocks.stop).embedding
    assert blank.are_blank().all()
    assert best_probe(entering.values[:, 0]) > 0.7
    tokens = model.tower.final_norm(model.weights, blank.values).double()
    for features in (embeddings, tokens.mean(1), tokens.amax(1)):
        assert best_probe(features) <= 0.2  # a guess gets 0.1
    assert neutral_share(model, embeddings[0]) >= 0.95
