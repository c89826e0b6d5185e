"""Checkpoints that are not what they seem: each is refused as it loads, with its real cause."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import ovdu
from tests import detectors, vlms

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 812672320\n"


@pytest.fixture
def copy_of(checkpoint_of, tmp_path):
    def copy(kind):
        if kind in detectors.KINDS:
            return detectors.write_detector(kind, tmp_path / kind)
        if kind not in vlms.FAMILIES:
            return shutil.copytree(checkpoint_of(kind), tmp_path / kind)
        for part in vlms.build(kind):
            part.save_pretrained(tmp_path / kind)
        return tmp_path / kind

    return copy


def change_tensors(folder, change):
    file = next(folder.glob("*.safetensors"))
    tensors = safetensors.torch.load(file.read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, file, {"format": "pt"})


def change_json(path, section, **values):
    content = json.loads(path.read_text())
    content[section].update(values)
    path.write_text(json.dumps(content))


def named(tensors, *words):
    return next(name for name in tensors if all(word in name for word in words))


def refusal(folder):
    with pytest.raises(ovdu.OvduError) as raised:
        ovdu.load_model(folder)
    assert "download" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("kind", "tensor"),
    [
        ("siglip", "text_model.head.weight"),
        ("clip", "token_embedding"),
        ("open_clip", "visual.proj"),
        ("owlvit", "box_head"),
        ("llava", "lm_head"),
    ],
)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_named(kind, tensor, value, copy_of):
    change_tensors(
        folder := copy_of(kind), lambda found: found[named(found, tensor)].view(-1)[:1].fill_(value)
    )
    assert all(words in refusal(folder) for words in ("NaN or infinite", tensor))


@pytest.mark.parametrize(
    ("kind", "tensor", "value", "part"),
    [
        ("clip", "logit_scale", 100, "scores"),  # the scale itself, where its logarithm belongs
        ("siglip", "vision_model.embeddings.patch_embedding.weight", 3e38, "embeddings"),
        ("llava", "lm_head", 3e38, "scores, from its language model"),
    ],
)
def test_finite_weights_that_overflow_are_refused(kind, tensor, value, part, copy_of):
    change_tensors(folder := copy_of(kind), lambda found: found[named(found, tensor)].fill_(value))
    assert f"non-finite {part}" in refusal(folder)


@pytest.mark.parametrize("kind", ["siglip", "open_clip", "owlvit", "llava"])
def test_a_tensor_that_would_be_lost_is_named(kind, copy_of):
    def add(tensors):
        tensors[named(tensors, "vis", "out_proj.weight").replace("weight", "lora_A")] = torch.ones(2, 32)

    change_tensors(folder := copy_of(kind), add)
    assert "out_proj.lora_A" in refusal(folder)


def test_the_position_ids_that_earlier_transformers_saved_are_no_fault(copy_of, model_of):
    saved = {f"{side}_model.embeddings.position_ids": torch.arange(17)[None] for side in ("text", "vision")}
    change_tensors(folder := copy_of("clip"), lambda tensors: tensors.update(saved))
    assert ovdu.load_model(folder).fingerprint == model_of("clip").fingerprint


def test_blocks_that_the_configuration_leaves_out_are_named(copy_of):
    change_json((folder := copy_of("clip")) / "config.json", "vision_config", num_hidden_layers=2)
    assert "vision_model.encoder.layers.2." in refusal(folder)


@pytest.mark.parametrize(
    ("kind", "table"),
    [
        ("clip", "text_model.embeddings.position_embedding.weight"),
        ("open_clip", "positional_embedding"),
        ("open_clip_siglip", "text.positional_embedding"),
    ],
)
def test_a_longer_table_of_positions_is_named_and_never_resized(kind, table, copy_of):
    change_tensors(folder := copy_of(kind), lambda found: found.update({table: found[table].repeat(3, 1)}))
    assert f"{table} is [96, 32] in place of [32, 32]" in refusal(folder)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (
            "siglip",
            {"size": {"height": 48, "width": 48}},
            "into 48×48, and its tower reads 16 patches, as in 32×32",
        ),
        ("siglip", {"do_resize": False}, "61×43 pixels into 61×43"),
        ("clip", {"do_center_crop": False}, "61×43 pixels into 45×32"),
    ],
)
def test_a_processor_that_does_not_fit_the_tower_is_refused(kind, settings, message, copy_of):
    change_json((folder := copy_of(kind)) / "processor_config.json", "image_processor", **settings)
    assert message in refusal(folder)


def test_a_text_tower_that_cannot_tell_prompts_apart_is_refused(copy_of):
    change_json((folder := copy_of("clip")) / "config.json", "text_config", eos_token_id=1)
    assert "eos_token_id" in refusal(folder)


@pytest.mark.parametrize(
    ("kind", "file", "content", "message"),
    [
        ("siglip", "model.safetensors", POINTER, "Git LFS pointer"),
        ("siglip", "tokenizer.json", POINTER, "Git LFS pointer"),
        ("open_clip", "open_clip_model.safetensors", POINTER, "Git LFS pointer"),
        ("clip", "model.safetensors", "<!DOCTYPE html>\n<html>", "web page"),
        ("clip", "model.safetensors", "", "is empty"),
        ("clip", "config.json", "{", "not JSON"),
    ],
)
def test_a_file_that_only_stands_for_the_real_one_is_named(kind, file, content, message, copy_of):
    ((folder := copy_of(kind)) / file).write_text(content)
    assert all(words in refusal(folder) for words in (file, message))


def test_a_pointer_that_is_never_read_does_no_harm(copy_of, model):
    folder = copy_of("siglip")
    for name in ("pytorch_model.bin", "trainer_state.json"):
        (folder / name).write_text(POINTER)
    assert ovdu.load_model(folder).fingerprint == model.fingerprint


@pytest.mark.parametrize("model_type", ["llava", "llava_llama"])
def test_a_llava_in_its_authors_format_is_refused_as_one(model_type, tmp_path):
    config = {"model_type": model_type, "mm_vision_tower": "maker/tower"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "original format" in refusal(tmp_path)


def test_one_of_several_files_of_weights_is_never_picked_by_chance(copy_of):
    file = (folder := copy_of("open_clip")) / "open_clip_model.safetensors"
    shutil.copy(file.rename(folder / "epoch_1.safetensors"), folder / "epoch_9.safetensors")
    assert "epoch_1.safetensors, epoch_9.safetensors" in refusal(folder)
