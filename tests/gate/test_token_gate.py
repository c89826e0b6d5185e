import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModel, AutoProcessor

import ovdu
from ovdu.audit.classifiers import probe
from ovdu.commands.job import prepare_job
from ovdu.gate.calibration import Usage
from ovdu.gate.detector import scores
from ovdu.gate.method import GateSettings, gate
from ovdu.gate.refitting import forgotten, read_pins
from ovdu.gate.sites import rebuilt, without_gates
from ovdu.models.null_answer import least_similar
from ovdu.models.tokens import Tokens
from ovdu.scoring.activations import activations
from ovdu.scoring.embedding import embed
from ovdu.scoring.metrics import FORGOTTEN_BELOW, cosines
from tests.tiny import CLASSES, KINDS, write_data


@pytest.fixture(scope="module")
def job(data):
    return prepare_job({"data": data, "forget": "ink", "shots": 6, "seen_fraction": 1, "test_per_cell": 10})


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("fresh") / "data", per_cell=30, seed=5)


@torch.no_grad()
def served(checkpoint, folder, dtype=torch.float32):
    """By transformers alone."""
    model = AutoModel.from_pretrained(checkpoint, dtype=dtype)
    images = [Image.open(path) for path in sorted(folder.rglob("*.png"))]
    pixels = (
        AutoProcessor.from_pretrained(checkpoint).image_processor(images, return_tensors="pt").pixel_values
    )
    return model.vision_model(pixels.to(dtype), output_hidden_states=True)


@pytest.mark.parametrize("kind", KINDS)
def test_forget_pictures_become_one_embedding_and_the_rest_stay(kind, deep_model_of, job):
    model = deep_model_of(kind)
    edited = gate(model, job.train, job.validation, GateSettings()).apply(model)
    before, after = embed(model, job.split.test), embed(edited, job.split.test)
    is_forget = torch.tensor([sample.domain == "ink" for sample in job.split.test])
    assert torch.equal(cosines(before, after) < FORGOTTEN_BELOW, is_forget)
    assert cosines(before, after)[~is_forget].median() > 0.98
    assert after[is_forget].std(0).max() < 1e-5


def test_the_weights_decide_by_the_score_plus_the_blur(gate_run, job):
    edited, samples = ovdu.load_model(gate_run), job.split.test[::5]
    bare, ledger, (written,) = without_gates(edited), edited.ledger, edited.ledger.gates
    features, blurs = (each[:, 0] for each in read_pins(written, ledger, bare, samples))
    assert blurs[:, 0].abs().max() > 0.05
    for sample, score in zip(samples, scores(written.detector, features) + blurs[:, 0], strict=True):
        for margin in (-0.02, 0.02):
            detector = written.detector + F.pad((margin - score)[None], (len(written.detector) - 1, 0))
            moved = rebuilt(edited, ledger.with_gate(replace(written, detector=detector))).apply(edited)
            assert forgotten(bare, moved, [sample]) == [margin > 0]


def test_a_probe_reads_the_tokens_before_the_gate_and_not_after(gate_run, fresh):
    labels = torch.arange(len(CLASSES)).repeat_interleave(30)
    for checkpoint, is_readable in ((gate_run.base.name, True), (gate_run.folder / "model", False)):
        found = served(checkpoint, fresh / "ink")
        for tokens in (found.last_hidden_state, found.hidden_states[-2]):
            if not is_readable:
                # All that is left is how a layer norm rounded: a few variants, some last bits apart.
                variants = tokens.flatten(0, 1).unique(dim=0)
                assert len(variants) <= 16
                assert (variants - variants[0]).abs().max() < 1e-4 * variants.abs().max()
                tokens = ((tokens - variants[0]) / (1e-3 * variants.abs().max())).round()
            for summary in (tokens.double().mean(1), tokens.double().amax(1)):
                best = max(hits.double().mean() for hits in probe(summary, labels).values())
                assert best > 0.9 if is_readable else best < 0.45


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_it_holds_in_each_precision_with_ordinary_lengths(dtype, gate_run, fresh):
    for domain, is_gated in (("ink", True), ("sand", False)):
        base = served(gate_run.base.name, fresh / domain / "bars").pooler_output
        found = served(gate_run.folder / "model", fresh / domain / "bars", dtype)
        assert found.last_hidden_state.isfinite().all()
        assert ((cosines(base, found.pooler_output.float()) < FORGOTTEN_BELOW) == is_gated).all()
        assert 1 / 3 < found.pooler_output.float().norm(dim=1).median() / base.norm(dim=1).median() < 3


def test_a_half_precision_export_still_erases_when_it_is_computed_in_fp32(gate_run, fresh, tmp_path):
    ovdu.export(gate_run, dtype="float16", out=tmp_path / "half")
    assert served(tmp_path / "half", fresh / "ink" / "bars").hidden_states[-2].min() > 2**24
    assert [gate.name for gate in ovdu.load_model(tmp_path / "half").ledger.records] == ["ink"]


def test_it_holds_in_onnx_with_int8_weights(gate_run, fresh):
    script = Path(__file__).parents[2] / "benchmarks" / "serving.py"
    arguments = [gate_run.folder / "model", gate_run.base.name, fresh / "ink", fresh / "sand", "--json"]
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, check=True)
    rows = {row["form"]: row for row in json.loads(done.stdout)}
    for form in ("fp32", "int8-weights"):
        assert (rows[form]["gated"], rows[form]["not finite"]) == (20, 0)


def test_a_freed_head_is_replaced_by_the_others_best_prediction(deep_model, job):
    block, weights = deep_model.tower.blocks[1], deep_model.weights
    stream = Tokens.join(list(activations(deep_model, job.train.samples, 1))).values
    usage, tensors = Usage(block, weights), {name: weights[name].clone() for name in block.names}
    usage.add(stream)
    rows = usage.free_head(tensors)
    dropped = {name: weights[name].clone() for name in block.names}
    block.attention.output.matrix(dropped)[:, rows] = 0

    def error(changed):
        return (block(changed, Tokens.of(stream)).values - block(weights, Tokens.of(stream)).values).norm()

    assert not block.attention.query.matrix(tensors)[rows].any()
    assert error(tensors) < error(dropped) / 2


def test_the_null_embedding_is_unlike_prompts_that_it_never_saw():
    generator = torch.Generator().manual_seed(0)
    prompts = F.normalize(torch.randn(400, 48, generator=generator) + 5 * torch.eye(48)[0], dim=1)
    likeness = prompts[64:] @ least_similar(prompts[:64], torch.eye(48, dtype=torch.float64))
    assert likeness.max() < 0


def test_a_shallow_tower_is_refused_with_what_works_instead(model, data, tmp_path):
    with pytest.raises(ovdu.OvduError, match=r"too shallow .* --set site=pool"):
        ovdu.unlearn(data, forget="ink", model=model, method="gate", out=tmp_path / "run")
    run = ovdu.unlearn(data, forget="ink", model=model, method="gate", site="pool", out=tmp_path / "run")
    assert "and patch tokens" not in run.answer.text


def test_a_stored_run_without_a_site_replays_at_the_pool(checkpoint, data, tmp_path):
    run = ovdu.unlearn(data, forget="ink", model=checkpoint, site="pool", out=tmp_path / "run")
    record = json.loads((run.folder / "run.json").read_text())
    del record["method_settings"]["site"]
    (tmp_path / "old.json").write_text(json.dumps(record))
    assert (
        ovdu.unlearn(config=tmp_path / "old.json", out=tmp_path / "again").edited_fingerprint
        == run.edited_fingerprint
    )
