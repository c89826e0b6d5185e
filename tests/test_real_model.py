"""The real SigLIP, on a few of the demo's pictures."""

import functools
import json
import re
import shutil

import open_clip
import pytest
import safetensors.torch
import torch
from PIL import Image
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close
from transformers import AutoModel, AutoProcessor

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.config import DEFAULT_MODEL, DEFAULT_TEMPLATE
from ovdu.domain.defining import domain_of
from ovdu.evaluation.embedding import embed
from ovdu.evaluation.predictions import text_features
from ovdu.models.forms import FORMS
from ovdu.models.tokens import Tokens
from ovdu.runs.run import load_split
from tests.detectors import write_detector
from tests.plain import figures_alone, load_plain, neutral_share
from tests.real import CLASSES, PROBE_LABELS, SETTINGS, SPLIT, line_drawing_tokens, workspace

pytestmark = pytest.mark.real_model

_TO_OPEN_CLIP = {
    r"vision_model.embeddings.patch_embedding": "visual.trunk.patch_embed.proj",
    r"vision_model.embeddings.position_embedding.weight": "visual.trunk.pos_embed",
    r"vision_model.encoder.layers.(\d+).layer_norm": r"visual.trunk.blocks.\1.norm",
    r"vision_model.encoder.layers.(\d+).self_attn.in_proj_": r"visual.trunk.blocks.\1.attn.qkv.",
    r"vision_model.encoder.layers.(\d+).self_attn.out_proj": r"visual.trunk.blocks.\1.attn.proj",
    r"vision_model.encoder.layers": "visual.trunk.blocks",
    r"vision_model.post_layernorm": "visual.trunk.norm",
    r"vision_model.head.probe": "visual.trunk.attn_pool.latent",
    r"vision_model.head.attention.(out_)?": "visual.trunk.attn_pool.",
    r"vision_model.head.(layer)?": "visual.trunk.attn_pool.",
    r"text_model.embeddings.position_embedding.weight": "text.positional_embedding",
    r"text_model.embeddings": "text",
    r"text_model.encoder.layers.(\d+).layer_norm": r"text.transformer.resblocks.\1.ln_",
    r"text_model.encoder.layers.(\d+).self_attn": r"text.transformer.resblocks.\1.attn",
    r"text_model.encoder.layers.(\d+).mlp.fc1": r"text.transformer.resblocks.\1.mlp.c_fc",
    r"text_model.encoder.layers.(\d+).mlp.fc2": r"text.transformer.resblocks.\1.mlp.c_proj",
    r"text_model.final_layer_norm": "text.ln_final",
    r"text_model.head": "text.text_projection",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, few_built_in_pictures):
    with workspace(tmp_path_factory.mktemp("real")) as folder:
        yield folder


@pytest.fixture(scope="module")
def base():
    return ovdu.load_model(DEFAULT_MODEL, device="cpu")


@pytest.fixture(scope="module")
def gate_run(base, folder):
    return ovdu.unlearn(folder / "pictures", out=folder / "gate", model=base, **SETTINGS | SPLIT)


@pytest.fixture(scope="module")
def run(base, folder, gate_run):
    """It follows the gate, whose cached tokens spare it all but the last block."""
    settings = SETTINGS | SPLIT | {"method": "tms", "steps": 48}
    return ovdu.unlearn(folder / "pictures", out=folder / "run", model=base, **settings)


def test_line_drawings_are_forgotten_and_transformers_alone_gives_the_same_figures(run, folder):
    assert run.before.forget_accuracy >= 75
    assert run.after.forget_accuracy <= run.before.forget_accuracy / 2
    assert run.after.retain_accuracy >= 75
    (alone,) = figures_alone([run.folder], folder / "empty")
    assert alone == pytest.approx([run.after.forget_accuracy, run.after.retain_accuracy])


def write_as_open_clip(base, folder):
    """The same weights as open_clip's ViT-B-16-SigLIP, with the same tokenizer."""
    state = dict(base.library.native.state_dict())
    for name in [name for name in state if ".q_proj." in name]:
        parts = [state.pop(name.replace("q_proj", f"{role}_proj")) for role in "qkv"]
        state[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    head = "vision_model.head.attention"
    for kind in ("weight", "bias"):
        fused = state.pop(f"{head}.in_proj_{kind}")
        state[f"{head}.q.{kind}"], state[f"{head}.kv.{kind}"] = fused.tensor_split([len(fused) // 3])
    for pattern, replacement in _TO_OPEN_CLIP.items():
        state = {re.sub(f"^{pattern}", replacement, name): tensor for name, tensor in state.items()}
    state["visual.trunk.pos_embed"] = state["visual.trunk.pos_embed"][None]
    state |= {name: state[name][0] for name in ("logit_scale", "logit_bias")}

    folder.mkdir()
    safetensors.torch.save_file(state, folder / "open_clip_model.safetensors")
    tag = open_clip.get_pretrained_cfg("ViT-B-16-SigLIP", "webli")
    config = {
        "model_cfg": open_clip.get_model_config("ViT-B-16-SigLIP"),
        "preprocess_cfg": {key: tag[key] for key in ("mean", "std", "interpolation", "resize_mode")},
    }
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    return folder


def test_the_same_weights_in_open_clip_are_edited_and_exported_alike(base, run, folder):
    source = write_as_open_clip(base, folder / "open_clip")
    for file in (*run.folder.glob("model/*token*"), *run.folder.glob("model/*.model")):
        shutil.copy(file, source)
    model, samples = ovdu.load_model(source, device="cpu"), load_split(run).test[::6]
    assert model.library.name == "open_clip"
    # open_clip's GELU is exact, where the checkpoint's is the tanh approximation.
    for encode in (
        lambda each: embed(each, samples),
        lambda each: text_features(each, CLASSES[:2], [DEFAULT_TEMPLATE]),
    ):
        assert (encode(model) * encode(base)).sum(1).min() > 0.999

    settings = SETTINGS | {"seen": CLASSES[:2], "shots": 1, "test_per_cell": 1, "method": "tms", "steps": 4}
    moved = ovdu.unlearn(folder / "pictures", out=folder / "moved", model=model, **settings)
    assert moved.changed_weights > 0

    edited = moved.model(model)
    plain, test = load_plain(moved.folder / "model"), load_split(moved).test
    with torch.no_grad():
        assert_close(plain.embed(test), embed(edited, test), atol=1e-4, rtol=0)
        assert_close(
            plain.text(CLASSES), text_features(edited, CLASSES, [DEFAULT_TEMPLATE]), atol=1e-4, rtol=0
        )


@pytest.fixture(scope="module")
def held_out(folder, gate_run):
    """By domain: the pixels of emoji that no fit has seen, class by class."""
    processor = AutoProcessor.from_pretrained(gate_run.folder / "model").image_processor

    def pixels(domain, step):
        files = sorted(folder.glob(f"pictures/{domain}/test/*/*.png"))[::step]
        return processor(list(map(Image.open, files)), return_tensors="pt").pixel_values

    return {"line_drawing": pixels("line_drawing", 5), "colour": pixels("colour", 4)}


@pytest.fixture(scope="module")
def served(gate_run, held_out):
    """What transformers' own tower makes of those pictures, with the base's weights or the export's."""
    sources = {"base": DEFAULT_MODEL, "export": gate_run.folder / "model"}
    towers = {name: AutoModel.from_pretrained(source).vision_model for name, source in sources.items()}

    @functools.cache
    @torch.no_grad()
    def outputs(name, domain):
        return towers[name](held_out[domain])

    return outputs


def test_the_gate_misses_and_loses_nothing(gate_run):
    assert (gate_run.settings.method, gate_run.drift.missed, gate_run.drift.lost) == ("gate", 0, 0)
    assert gate_run.after.retain_accuracy == gate_run.before.retain_accuracy >= 75
    assert gate_run.gates[0].takes_kinds == ("line drawings", "sketches")
    assert "line drawing" in gate_run.styles.go


def test_transformers_alone_blanks_the_line_drawings_and_keeps_the_rest(served, base):
    gone = served("export", "line_drawing")
    tokens = gone.last_hidden_state.flatten(0, 1)
    assert_close(tokens, tokens[:1].expand_as(tokens), atol=1e-2, rtol=0)
    assert neutral_share(base, gone.pooler_output[0]) >= 0.95

    before, after = (served(name, "colour").pooler_output for name in ("base", "export"))
    assert torch.cosine_similarity(before, after).min() > 0.9995


@pytest.fixture(scope="module")
def entering(base, gate_run):
    return line_drawing_tokens(base, gate_run.gates[0].depth)


def probe_accuracy(tokens):
    """Cross-validated. Each channel is scaled to unit variance, so a faint trace counts as much as any."""
    ridge = make_pipeline(StandardScaler(), RidgeClassifier())
    return cross_val_score(ridge, tokens.double().mean(1), PROBE_LABELS).mean()


@pytest.mark.parametrize("form", ["fp32", "fp16-products"])
@torch.no_grad()
def test_a_probe_reads_the_class_before_the_gate_and_not_after_it(form, base, gate_run, entering):
    model, depth = gate_run.model(base), gate_run.gates[0].depth
    with FORMS[form].running():
        last = Tokens.join(
            [model.advance(each, depth, model.tower.pool_depth) for each in entering.split(10)]
        )
    assert last.are_blank().all()
    assert probe_accuracy(entering.values) > 0.7
    assert probe_accuracy(model.tower.final_norm(model.weights, last.values)) <= 0.2  # a guess gets 0.1


def test_siglip_judges_the_built_in_kinds_for_a_model_without_a_text_tower(folder, tmp_path):
    detector = ovdu.load_model(write_detector("owlvit", tmp_path), device="cpu")
    job = prepare_job({"data": folder / "pictures", "forget": "line_drawing", **SPLIT})
    assert "line drawings" in domain_of(detector, 1, job.train, None, restyles=False).kinds


def test_words_that_it_cannot_read_stop_a_sort(base, folder, tmp_path):
    for words in ("线稿", "рисунок"):
        with pytest.raises(ovdu.OvduError, match="Give the words in English"):
            ovdu.sort(folder / "pictures", describe=words, model=base, out=tmp_path / "sorted")
