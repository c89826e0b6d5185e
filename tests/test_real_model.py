"""The real SigLIP, on a few of the demo's pictures."""

import json
import re
import shutil

import open_clip
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoProcessor

import ovdu
from ovdu.config import DEFAULT_MODEL, DEFAULT_TEMPLATE
from ovdu.data.demo import write_demo_pictures
from ovdu.data.pictures import load
from ovdu.runs.run import load_base_and_edit, load_split
from ovdu.scoring.embedding import embed
from ovdu.scoring.zero_shot import text_features
from tests.plain import figures_alone, load_plain

pytestmark = pytest.mark.real_model

CLASSES = ("bird", "building", "fruit")
SETTINGS = {"forget": "line_drawing", "device": "cpu", "validation_per_cell": 0, "method": "tms"}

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
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    write_demo_pictures(folder / "pictures")
    for cell in list(folder.glob("pictures/*/*/*")):
        if cell.name not in CLASSES:
            shutil.rmtree(cell)
    yield folder
    shutil.rmtree(folder)  # gigabytes, which pytest would keep


@pytest.fixture(scope="module")
def base():
    return ovdu.load_model(DEFAULT_MODEL, device="cpu")


@pytest.fixture(scope="module")
def run(base, folder):
    settings = SETTINGS | {"seen_fraction": 1, "shots": 4, "test_per_cell": 2, "method": "tms", "steps": 48}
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

    _, edited = load_base_and_edit(moved, model)
    plain, test = load_plain(moved.folder / "model"), load_split(moved).test
    with torch.no_grad():
        assert_close(plain.embed(test), embed(edited, test), atol=1e-4, rtol=0)
        assert_close(
            plain.text(CLASSES), text_features(edited, CLASSES, [DEFAULT_TEMPLATE]), atol=1e-4, rtol=0
        )


def test_a_token_gate_leaves_one_token_and_keeps_the_rest(base, folder):
    settings = {
        "seen_fraction": 1,
        "shots": 4,
        "test_per_cell": 2,
        "validation_per_cell": 0,
        "augment": False,
    }
    run = ovdu.unlearn(
        folder / "pictures", forget="line_drawing", out=folder / "gate", model=base, method="gate", **settings
    )
    assert (run.drift.misses, run.drift.false_alarms) == (0, 0)
    assert run.drift.retain_median_cosine > 0.98

    tower = AutoModel.from_pretrained(run.folder / "model").vision_model
    gone = [load(sample) for sample in load_split(run).test if sample.domain == "line_drawing"][::3]
    pixels = AutoProcessor.from_pretrained(run.folder / "model").image_processor(gone, return_tensors="pt")
    with torch.no_grad():
        found, before = tower(**pixels), base.library.native.vision_model(**pixels)
    tokens = found.last_hidden_state.flatten(0, 1)
    assert_close(tokens, tokens[:1].expand_as(tokens), atol=1e-2, rtol=0)
    assert_close(found.pooler_output.norm(dim=1), before.pooler_output.norm(dim=1), atol=0, rtol=0.5)
    text = text_features(base, CLASSES, [DEFAULT_TEMPLATE])
    assert torch.cosine_similarity(found.pooler_output[:, None], text, dim=-1).max() < -0.1
