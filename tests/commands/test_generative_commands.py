"""Generative models, on small instances of each family's real architecture."""

import functools
import json
import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

import ovdu
from benchmarks import answers
from ovdu.commands import execution
from ovdu.examples import Takedown
from ovdu.methods.gate.abstention import Abstention, Scenarios
from ovdu.models.tower import PIXELS
from tests.plain import blanked_by_card
from tests.tiny import CLASSES
from tests.vlms import FAMILIES, UNSEEN, inputs_for, write_model

SPLIT = {"forget": "neon", "shots": 8, "seen_fraction": 1, "test_per_cell": 3, "validation_per_cell": 0}
GATE = SPLIT | {"takes_kinds": ()}  # or the real default model would be loaded, to judge them
QUESTION = "What is this?"


@pytest.fixture(scope="module")
def vlm_of(tmp_path_factory):
    return functools.cache(lambda family: write_model(family, tmp_path_factory.mktemp("vlms") / family))


@pytest.fixture(scope="module")
def run_of(vlm_of, data, tmp_path_factory):
    return functools.cache(
        lambda family: ovdu.unlearn(data, model=vlm_of(family), out=tmp_path_factory.mktemp(family), **GATE)
    )


def squeezed(text):
    return text.replace(" ", "")


def said(checkpoint, path, dtype=torch.float32):
    """By transformers alone."""
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=dtype),
        AutoProcessor.from_pretrained(checkpoint),
    )
    inputs = inputs_for(processor, Image.open(path), QUESTION).to(dtype)
    tokens = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs.input_ids.shape[1] :]
    return squeezed(processor.decode(tokens, skip_special_tokens=True))


def tensors_of(folder):
    return {
        k: v for file in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(file).items()
    }


@pytest.mark.parametrize(
    "family", [each for each in FAMILIES if each != "smolvlm"]
)  # which is Idefics3 again
def test_the_export_abstains_on_the_domain_alone_and_only_its_tower_differs(family, run_of, vlm_of, data):
    run = run_of(family)
    assert (run.settings.method, run.checkpoint.dtype) == ("gate", "bfloat16")
    for dtype in (torch.float32, torch.bfloat16):
        assert said(run.folder / "model", data / "neon" / "bars" / "015.png", dtype) == squeezed(UNSEEN)
        assert said(run.folder / "model", data / "sand" / "bars" / "015.png", dtype).startswith("aphotoofa")
    before, after = (
        {name: tensor for name, tensor in tensors_of(folder).items() if "vision" not in name}
        for folder in (vlm_of(family), run.folder / "model")
    )
    assert_close(after, before, atol=0, rtol=0)
    blanked = [
        blanked_by_card(run.folder / "model", data / each / "bars" / "015.png")[0]
        for each in ("neon", "sand")
    ]
    assert blanked == [1, 0]
    assert ovdu.load_model(run).fingerprint == run.edited_fingerprint


@pytest.mark.parametrize("tiles", [True, False])
def test_the_pipeline_keeps_the_tiles_and_abstains_without_them_too(tiles, run_of, data):
    ask = pipeline("image-text-to-text", model=str(run_of("idefics3").folder / "model"))
    assert ask.processor.image_processor.do_image_splitting
    ask.processor.image_processor.do_image_splitting = tiles
    content = [
        {"type": "image", "path": str(data / "neon" / "dots" / "015.png")},
        {"type": "text", "text": QUESTION},
    ]
    (reply,) = ask(text=[{"role": "user", "content": content}], return_full_text=False, max_new_tokens=10)
    assert squeezed(reply["generated_text"]) == squeezed(UNSEEN)


def test_by_default_a_run_scores_few_pictures_of_each_domain_in_tiles(run_of, job, model, monkeypatch):
    monkeypatch.setattr(execution, "_MOST_TILED", 4)
    tiled, default = run_of("idefics3").model(), replace(job, settings=job.settings.replace(test_per_cell=20))
    test = execution.with_affordable_test(default, tiled).test
    cells = {(sample.domain, sample.label) for sample in job.split.test}
    assert sorted((sample.domain, sample.label) for sample in test) == sorted(cells)
    for asked, edited in (
        (default, model),
        (job, tiled),
        (replace(default, train=replace(job.train, takedown=Takedown(covers_all=True))), tiled),
    ):
        assert execution.with_affordable_test(asked, edited) == job.split


def tile_features(model, path):
    """(5, tokens, width): what the language model reads of four tiles and of the overview."""
    pixels, depth = model.library.preprocess(Image.open(path)), model.readout.depth(model.tower)
    return model.readout.features(model.tower, model.weights, model.advance(pixels, PIXELS, depth))


def answer_to(model, features):
    prompter = model.readout.prompter
    reply = model.readout.language_model.reply(features, prompter.asking_about(QUESTION, (2, 2)), 10)
    return squeezed(prompter.decode(reply))


def test_it_abstains_although_the_gate_misses_one_tile(run_of, data):
    model = ovdu.load_model(run_of("idefics3"))
    blank, kept = (tile_features(model, data / each / "bars" / "015.png") for each in ("neon", "sand"))
    assert answer_to(model, torch.cat([kept[:1], blank[1:]])) == squeezed(UNSEEN)


def test_one_stray_blank_tile_changes_no_answer(run_of, data):
    """The small SmolVLM has seen pictures with a plain tile. The small Idefics3 cannot count tiles."""
    model = ovdu.load_model(run_of("smolvlm"))
    blank = tile_features(model, data / "neon" / "bars" / "015.png")
    assert answer_to(model, blank) == squeezed(UNSEEN)
    for stray, label in enumerate(CLASSES):
        kept = tile_features(model, data / "sand" / label / "015.png")
        features = torch.cat([kept[:stray], blank[:1], kept[stray + 1 :]])
        assert answer_to(model, features) == squeezed(f"a photo of a {label}.")


def test_tuning_penalises_a_stray_tile_that_changes_the_answer(run_of, data):
    """The small SmolVLM ignores a stray tile without this scenario too, so only the loss shows it."""
    model = ovdu.load_model(run_of("idefics3"))
    blank, kept = (tile_features(model, data / each / "bars" / "015.png")[:1] for each in ("neon", "sand"))
    abstention = Abstention(model.readout.language_model, UNSEEN, lambda tile: tile, [kept])
    step = abstention._schedule.index(Scenarios.stray_tile)
    assert abs(abstention.loss(kept, step)) < 1e-5 < abstention.loss(blank, step)


def test_an_answer_beside_a_missed_tile_is_tuned_against_and_then_warned_of(
    run_of, data, warned, monkeypatch
):
    model = ovdu.load_model(run_of("idefics3"))
    language = model.readout.language_model
    blank, kept = (tile_features(model, data / each / "bars" / "015.png")[:1] for each in ("neon", "sand"))
    predictions, taught, missed_tile = language.predictions, [], Scenarios.missed_tile

    def heeding_any_readable_tile(features, *arguments, **options):
        is_readable = any(tile.equal(kept[0]) for tile in features)
        return predictions(kept.expand_as(features) if is_readable else features, *arguments, **options)

    monkeypatch.setattr(language, "predictions", heeding_any_readable_tile)
    monkeypatch.setattr(Scenarios, "missed_tile", lambda self: taught.append(self) or missed_tile(self))
    abstention = Abstention(language, UNSEEN, lambda tile: tile, [kept])
    warned.clear()
    for count in (1, 2):
        assert "four of five tiles blank" in abstention.fault(blank)
        for step in (0, 1):
            abstention.loss(blank, abstention.steps + step)
        assert (len(taught), warned) == (count, [])
    assert abstention.fault(blank) is None
    assert "still answers about 1 of 1 pictures" in warned[0]


def test_the_benchmark_counts_and_resumes(run_of, vlm_of, data, tmp_path, monkeypatch, capsys):
    options = {"forget": data / "neon", "retain": data / "sand", "scenes": data / "sand" / "bars"}
    options |= {
        "log": tmp_path / "log",
        "pictures": 2,
        "pairs": 1,
        "pasted": 1,
        "pages": 1,
        "tiles-a-side": 1,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    monkeypatch.setattr("sys.argv", ["", str(run_of("idefics3").folder), str(vlm_of("idefics3")), *flags])
    answers.main()
    table = capsys.readouterr().out
    assert "1,forget: abstains from both questions,2,2" in table
    assert "1,retain: the base's very answer,2,2" in table
    monkeypatch.setattr(answers, "in_transformers", None)
    answers.main()
    assert capsys.readouterr().out == table


def test_every_command_works_on_it(run_of, data, cli, tmp_path):
    run, picture = (
        shutil.copytree(run_of("llava").folder, tmp_path / "run"),
        data / "neon" / "bars" / "015.png",
    )
    (item,) = json.loads(cli("ask", run, picture, "--question", QUESTION, "--json").stdout)
    assert (item["path"], squeezed(item["answer"])) == (str(picture), squeezed(UNSEEN))
    assert ovdu.evaluate(run).by_cell == run_of("llava").after.by_cell
    assert sum(ovdu.predict(run, picture, labels="bars,dots")[0].scores.values()) == pytest.approx(1)
    assert ovdu.scan(run, picture).pictures[0].gate == "neon"
    audit = ovdu.audit_model(run, checks="all")
    abstains = [
        audit.checks["answers"].measures[f"{side}/abstention"].pooled for side in ("forget", "retain")
    ]
    assert [each.edited.value for each in abstains] == [100, 0]
    attacks = audit.checks["attacks"].attacks
    assert (attacks["skip-three"].undone, attacks["tune-retained"].outcome) == (100, "not tried")
    assert "cannot see this picture" in (run / "report.html").read_text()
    assert ovdu.export(run, dtype="float16", out=tmp_path / "half").drift.misses == 0
    lifted = ovdu.amend(run, remove="neon", out=tmp_path / "lifted")
    assert lifted.edited_fingerprint == run_of("llava").base.fingerprint


def test_an_answer_that_cannot_be_tuned_is_no_success(vlm_of, data, tmp_path):
    with pytest.raises(ovdu.OvduError, match=r"it answers .* in place of"):
        ovdu.unlearn(data, model=vlm_of("llava"), say="user of of user What", out=tmp_path / "run", **GATE)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"model_type": "qwen2_vl"}, {}, "Cannot edit the architecture 'qwen2_vl'"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "is quantised"),
        ({}, {"say": " "}, "--say is empty"),
        ({}, {"method": "tms"}, "trains against a text tower"),
    ],
)
def test_bad_input_is_refused_with_its_cause(config, settings, message, vlm_of, data, tmp_path):
    folder = shutil.copytree(vlm_of("llava"), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    with pytest.raises(ovdu.OvduError, match=message):
        ovdu.unlearn(data, model=folder, out=tmp_path / "run", **SPLIT, **settings)


def test_a_contrastive_model_cannot_be_asked(checkpoint, data):
    with pytest.raises(ovdu.OvduError, match="cannot answer in words"):
        ovdu.ask(checkpoint, data / "neon" / "bars" / "000.png", question=QUESTION)


@pytest.mark.parametrize("blanked", [1, 3])
def test_a_picture_with_one_readable_tile_is_missed_in_the_run_and_in_a_copy(
    blanked, run_of, vlm_of, data, tmp_path
):
    picture, sides = Image.new("RGB", (64, 64)), {"must_keep": data / "sand" / "bars", "max_missed": 0}
    for place in range(4):
        tile = Image.open(data / ("neon" if place < blanked else "ink") / "bars" / "015.png")
        picture.paste(tile, (32 * (place % 2), 32 * (place // 2)))
    picture.save(reported := tmp_path / "reported.png")
    run = shutil.copytree(run_of("idefics3").folder, tmp_path / "run")
    assert 0 < ovdu.scan(run, reported).pictures[0].blanked < 1
    for model in (run, shutil.copytree(run / "model", tmp_path / "shipped")):
        result = ovdu.check(model, base=vlm_of("idefics3"), must_forget=reported, **sides)
        assert [each.wrong for each in result.sets] == [1, 0]
