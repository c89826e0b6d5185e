"""Folders of generative models, as people have them. No model here is trained."""

import json

import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, AutoProcessor

import ovdu
from ovdu.models.tower import PIXELS
from tests.vlms import FAMILIES, build, inputs_for

PICTURE = Image.effect_noise((40, 18), 60).convert("RGB")


def write(family, folder, shard="200KB"):
    model, processor = build(family)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard)
    processor.save_pretrained(folder)
    return folder


def rewrite(path, without=(), **values):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | values))


def logits_of(folder):
    """By transformers alone."""
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    inputs = inputs_for(AutoProcessor.from_pretrained(folder), PICTURE, "What is this?")
    return model(**inputs.to(model.dtype)).logits


@pytest.mark.parametrize(
    ("family", "config", "shard"),
    [
        *((family, {}, "50KB") for family in FAMILIES),
        ("llava", {"vision_feature_layer": 4}, "1GB"),
    ],
)
def test_a_tower_gains_and_loses_blocks_in_its_files(family, config, shard, tmp_path):
    def saved(model, name):
        (tmp_path / name).mkdir()
        model.library.save(tmp_path / name, model.weights, torch.bfloat16, ())
        assert torch.equal(logits_of(tmp_path / name), logits_of(base))
        loaded = ovdu.load_model(tmp_path / name)
        assert loaded.fingerprint == model.fingerprint
        return loaded

    base = write(family, tmp_path / "base", shard)
    rewrite(base / "config.json", **config)
    model = ovdu.load_model(base)
    grown = saved(model.with_blocks([0, 1, None, None, None, 2, 3, 4, 5]), "grown")
    assert grown.readout.depth(grown.tower) == model.readout.depth(model.tower) + 3
    assert saved(grown.with_blocks([0, 1, 5, 6, 7, 8]), "shrunk").fingerprint == model.fingerprint


@pytest.fixture
def llava(tmp_path):
    PICTURE.save(tmp_path / "a.png")
    return write("llava", tmp_path / "llava")


@pytest.mark.parametrize(
    ("fields", "template", "message"),
    [
        ({"num_additional_image_tokens": 0}, None, "room for 15 picture tokens, and its tower gives 16"),
        ({"patch_size": None}, None, "lacks patch_size, which is 8"),
        ({"image_processor": {"image_processor_type": "CLIPImageProcessor"}}, None, "224×224 pixels"),
        ({}, "{{ 'user: ' + messages[0].content }}", "cannot place a picture"),
        ({}, "{{ messages[0].content[-1].text }}", "cannot place a picture"),
        ({}, "", "nor its tokenizer has a chat template"),
    ],
)
def test_a_processor_that_does_not_fit_is_refused_with_its_cause(fields, template, message, llava):
    rewrite(llava / "processor_config.json", **fields)
    if template is not None:
        (llava / "chat_template.jinja").write_text(template)
    with pytest.raises(ovdu.OvduError, match=message):
        ovdu.load_model(llava)


def test_a_template_in_the_tokenizer_is_used_and_exported_where_transformers_looks(llava, tmp_path):
    expected = logits_of(llava)
    rewrite(llava / "tokenizer_config.json", chat_template=(llava / "chat_template.jinja").read_text())
    (llava / "chat_template.jinja").unlink()
    model = ovdu.load_model(llava)
    (tmp_path / "out").mkdir()
    model.library.save(tmp_path / "out", model.weights, torch.bfloat16, ())
    assert AutoProcessor.from_pretrained(tmp_path / "out").chat_template
    assert torch.equal(logits_of(tmp_path / "out"), expected)


def test_the_cache_does_not_outlive_a_change_to_the_tokenizer(llava, tmp_path):
    def scores():
        return ovdu.predict(llava, tmp_path / "a.png", labels="bars,dots")[0].scores

    before, file = scores(), llava / "tokenizer.json"
    file.write_text(
        file.read_text().replace('"bars"', "?!").replace('"dots"', '"bars"').replace("?!", '"dots"')
    )
    assert scores() == pytest.approx({"bars": before["dots"], "dots": before["bars"]}, abs=1e-6)
    assert before["bars"] != pytest.approx(before["dots"], abs=1e-4)


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_thinning_equal_tokens_keeps_the_predictions(family, tmp_path):
    language = ovdu.load_model(write(family, tmp_path)).readout.language_model
    prompter = language.prompter
    asked = [
        prompter.asking(text).answered(prompter.answer_tokens("a photo"))
        for text in ("What is this?", "I see")
    ]
    count = prompter.picture_tokens(asked[0])
    features = torch.randn(32, generator=torch.Generator().manual_seed(0)).expand(1, count, -1)
    whole, weighted, dropped = (
        torch.cat(list(language.predictions(features, asked, thinning)))
        for thinning in (None, *(torch.tensor([[0, 0, 0, each] * (count // 4)]) for each in (4, 1)))
    )
    assert (weighted - whole).abs().max() < 0.3 * (dropped - whole).abs().max()


@pytest.mark.parametrize("family", FAMILIES)
def test_likelihoods_equal_the_librarys_own(family, tmp_path):
    model, image = ovdu.load_model(write(family, tmp_path)), PICTURE
    readout, language, prompter = model.language, model.language.language_model, model.language.prompter
    tokens = model.advance(model.library.preprocess(image), PIXELS, readout.depth(model.tower))
    answers = [prompter.answer_tokens(text) for text in ("a photo of a dots", "a bars", "I cannot see")]
    asked = prompter.asking("What is this?", image.size)
    ours = language.log_likelihoods(
        readout.features(model.tower, model.weights, tokens), list(map(asked.answered, answers))
    )
    native = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    for answer, found in zip(answers, ours, strict=True):
        inputs = inputs_for(AutoProcessor.from_pretrained(tmp_path), image, "What is this?")
        inputs.pop("labels", None)
        for key, more in (
            ("input_ids", answer),
            ("attention_mask", [1] * len(answer)),
            ("token_type_ids", [family == "paligemma"] * len(answer)),
        ):
            if key in inputs:
                inputs[key] = torch.cat([inputs[key], torch.tensor([more]).long()], 1)
        chances = native(**inputs).logits[0, -len(answer) - 1 : -1].log_softmax(-1)
        assert_close(
            found, sum(row[token] for row, token in zip(chances, answer, strict=True)), atol=1e-5, rtol=0
        )
