"""The default gate, which judges whole pictures before the last block."""

import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModel, AutoProcessor

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.data.pictures import require_readable
from ovdu.evaluation.embedding import activations, embed
from ovdu.methods.gate.circuit import with_circuit
from ovdu.methods.gate.pooled_classifier import PooledClassifier
from ovdu.models.tokens import Tokens
from ovdu.progress import Listener, listening
from ovdu.runs.run import load_split
from tests.tiny import CLASSES, KINDS, draw, write_data


def test_the_logit_is_linear_in_what_each_head_pools():
    generator = torch.Generator().manual_seed(0)
    tokens, keys, weight = (torch.randn(*shape, generator=generator) for shape in ((5, 6), (2, 6), (2, 6)))
    normal, wanted = [(each - each.mean()) / each.std(correction=0) for each in tokens], 0.5
    for key, own in zip(keys, weight, strict=True):
        shares = [(key @ each).exp() for each in normal]
        wanted += sum(share * (own @ each) for share, each in zip(shares, normal, strict=True)) / sum(shares)
    found = PooledClassifier(keys, weight, torch.tensor(0.5)).logits(tokens[None])
    assert float(found) == pytest.approx(float(wanted), abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_first_blocks_attention_gives_every_token_that_logit(kind, gate_run_of):
    model = gate_run_of(kind).model()
    ledger, depth = model.ledger, model.ledger.blocks.start
    tokens = Tokens.join(list(activations(model, load_split(gate_run_of(kind)).test[::9], depth))).values
    added = model.tower.blocks[depth].attend(model.weights, tokens)[1] - tokens - ledger.circuit.stream.offset
    wanted = (
        ledger.pooled[0].logits(tokens)[:, None, None] * ledger.circuit.stream.for_pooled(1).logit_signals
    )
    torch.testing.assert_close(added, wanted.expand_as(added), atol=1e-2 * float(wanted.abs().max()), rtol=0)
    assert ledger.blocks.stop == model.tower.block_count - 1


@pytest.mark.parametrize("kind", ["siglip", "clip"])
@torch.no_grad()
def test_the_last_but_one_hidden_state_is_gated(kind, gate_run_of):
    run, generator = gate_run_of(kind), np.random.default_rng(3)
    images = [draw(domain, label, generator) for domain in ("ink", "sand") for label in CLASSES]
    pixels = (
        AutoProcessor.from_pretrained(run.base.name).image_processor(images, return_tensors="pt").pixel_values
    )
    before, after = (
        AutoModel.from_pretrained(each).vision_model(pixels, output_hidden_states=True).hidden_states[-2]
        for each in (run.base.name, run.folder / "model")
    )
    assert Tokens.of(after[:4]).are_blank().all()
    assert F.cosine_similarity(before[4:], after[4:], dim=-1).median() > 0.999


def test_the_saved_classifier_needs_numpy_alone(gate_run):
    test, saved = load_split(gate_run).test, np.load(gate_run.folder / "classifier.npz")
    flagged = (embed(gate_run.base(), test).numpy() @ saved["weight"] + saved["bias"] > 0).any(1)
    assert (flagged.tolist(), saved["names"].tolist()) == ([each.domain == "ink" for each in test], ["ink"])


def test_predict_says_forgotten_and_gives_no_label(gate_run, data, cli):
    files, labels = [data / each / "bars" / "015.png" for each in ("ink", "sand")], ("--labels", "bars,dots")
    printed = json.loads(cli("predict", gate_run.folder, *files, *labels, "--json").stdout)
    assert [(each["forgotten"], each["label"]) for each in printed] == [(True, None), (False, "bars")]
    assert cli("predict", gate_run.folder, files[0], *labels).stdout.endswith("015.png: forgotten\n")


def test_the_styles_and_too_few_pictures_are_said_before_the_fit(deep_model, tmp_path):
    data, said = write_data(tmp_path / "data", per_cell=4, domains=("ink", "sand")), []

    class Recorder(Listener):
        note = warn = said.append

        def track(self, items, description, total):
            said.append(description)
            return items

    with listening(Recorder()):
        run = ovdu.unlearn(
            {each.name: each for each in data.iterdir()}, forget="ink", model=deep_model, out=tmp_path / "run"
        )
    too_few = next(each for each in said if each.startswith("Too few pictures for a verdict"))
    assert "to forget can be tested, and it takes 10" in too_few
    assert said.index(too_few) < said.index(str(run.styles)) < said.index("Fitting the classifier")
    assert sum(run.styles.forget.values()) == sum(each.domain == "ink" for each in run.split.train)
    for file in ("report.html", "model/README.md"):
        assert ", ".join(run.styles.stay) in (run.folder / file).read_text()


def test_regions_cannot_follow_a_gate_of_whole_pictures(gate_run, data, cli, tmp_path):
    flags = "--forget", "neon", "--regions", "--model", gate_run.folder, "--out", tmp_path / "run"
    assert "too late in the tower to find a region" in " ".join(cli("unlearn", data, *flags).stderr.split())


@pytest.mark.parametrize("regions", [False, True])
def test_a_later_takedown_neither_widens_nor_breaks_a_pin(regions, data, deep_model, tmp_path):
    def sides(forget):
        return {
            "data": {name: data / name for name in (forget, "sand")},
            "forget": forget,
            "regions": regions,
        }

    def forgotten(run, folder):
        return [each.forgotten for each in ovdu.scan(run, folder).pictures]

    pins = {"must_keep": data / "ink/bars/000.png", "must_forget": data / "sand/dots/000.png"}
    pinned = ovdu.amend(
        ovdu.unlearn(model=deep_model, out=tmp_path / "first", **sides("ink")),
        out=tmp_path / "pinned",
        **pins,
    )
    shutil.rmtree(tmp_path / "first")
    later = ovdu.unlearn(model=pinned, out=tmp_path / "later", **sides("neon"))
    assert [forgotten(later, each) for each in pins.values()] == [[False], [True]]
    for label in ("checks", "dots", "rungs"):
        assert forgotten(later, data / "ink" / label) == forgotten(pinned, data / "ink" / label)
    scorers = [each.model().ledger for each in (pinned, later)]
    before, after = (each.scorers(each.circuit)[-1] for each in scorers)
    assert torch.equal(before.weight, after.weight)


def test_near_copies_of_one_picture_are_refused_with_the_cause(data, deep_model, tmp_path):
    (tmp_path / "frames").mkdir()
    with Image.open(data / "ink/bars/000.png") as frame:
        for number in range(30):
            frame.putpixel((0, 0), (number, number, number))
            frame.save(tmp_path / "frames" / f"{number}.png")
    job = prepare_job({"data": {name: data / name for name in ("ink", "sand")}, "forget": "ink"})
    copies = [
        replace(each, picture=replace(each.picture, domain="ink"))
        for each in require_readable(tmp_path / "frames")
    ]
    train = replace(
        job.train, samples=(*copies, *(each for each in job.train.samples if each.domain == "sand"))
    )
    with pytest.raises(ovdu.OvduError, match="to forget are all near copies"):
        job.method(deep_model, train, job.validation, job.method_settings)


def test_a_run_writes_the_circuit_once_and_reads_no_picture_for_a_cached_stream(gate_run, data, tmp_path):
    with (
        patch("ovdu.methods.gate.ledger.with_circuit", wraps=with_circuit) as written,
        patch("ovdu.methods.gate.residual_stream.activations", wraps=activations) as read,
    ):
        sides = {name: data / name for name in ("ink", "sand")}
        ovdu.unlearn(sides, forget="ink", model=gate_run.base(), out=tmp_path / "run")
    assert (written.call_count, read.call_count) == (1, 0)
