import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.linalg
import torch

import ovdu
from ovdu.config import EntanglementSettings
from ovdu.evaluation.audit.entanglement import Entanglement, layer_features, overlap
from ovdu.evaluation.embedding import activations, embed
from ovdu.models import prompts
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens

SMALL = {"pictures": 12, "rank": 3}
FILES = {"entanglement.json", "principal-angles.svg", "singular-vectors.svg"}


@pytest.mark.parametrize("centre", [False, True])
def test_the_angles_equal_scipys_between_eigenvectors(centre):
    rows = np.random.default_rng(0).normal(1, 1, (33, 8))
    domains = ["a"] * 10 + ["b"] * 20 + ["c"] * 3

    def basis(part):
        part = part - part.mean(0) if centre else part
        return np.linalg.eigh(part.T @ part).eigenvectors[:, :-4:-1]

    def cosines(other):
        return np.cos(scipy.linalg.subspace_angles(basis(rows[:10]), basis(other)))[::-1]

    found = overlap("x", torch.tensor(rows), domains, EntanglementSettings(forget="a", rank=3, centre=centre))
    assert found.cosines == pytest.approx(cosines(rows[10:]))
    assert found.mean_cosine == pytest.approx(cosines(rows[10:]).mean())
    assert found.by_retain_domain == {"b": pytest.approx(cosines(rows[10:30]).mean()), "c": None}
    similarity = [[abs(u @ v) for v in basis(rows[10:]).T] for u in basis(rows[:10]).T]
    np.testing.assert_allclose(found.vector_similarity, similarity)


@pytest.mark.parametrize("degrees", [0, 60, 90])
def test_lines_at_a_known_angle_overlap_by_its_cosine_until_they_are_shuffled(degrees):
    angle = math.radians(degrees)
    rows = torch.tensor([[2.0, 0, 0]] * 100 + [[math.cos(angle), math.sin(angle), 0]] * 100)
    found = overlap("x", rows, ["a"] * 100 + ["b"] * 100, EntanglementSettings(forget="a", rank=1))
    assert found.mean_cosine == pytest.approx(math.cos(angle), abs=1e-6)
    assert found.shuffled_mean_cosine > 0.99


@pytest.mark.parametrize("kind", ["siglip", "clip"])
@pytest.mark.parametrize("prompted", [False, True])
def test_a_layers_feature_is_the_mean_of_the_pictures_own_tokens(kind, prompted, model_of, job):
    model, samples = model_of(kind), job.train.samples[:3]
    if prompted:
        model = prompts.prompted(model, {prompts.VISION: torch.linspace(-1, 1, 128).view(2, 2, 32)})
    *blocks, last = layer_features(model, samples).values()
    assert len(blocks) == model.tower.pool_depth
    for depth, rows in enumerate(blocks, 1):
        tokens = Tokens.join(list(activations(model, samples, depth))).values
        torch.testing.assert_close(rows, tokens[:, : 16 if kind == "siglip" else 17].mean(1))
    torch.testing.assert_close(last, embed(model, samples))


def test_each_picture_passes_once_whatever_is_forgotten(model, data, empty_cache, monkeypatch):
    passed, forward = [], Model.forward
    monkeypatch.setattr(
        Model,
        "forward",
        lambda self, tokens, depth: passed.append(len(tokens)) or forward(self, tokens, depth),
    )
    first, several, again = (
        ovdu.entanglement(data, forget=forget, model=model, **SMALL) for forget in ("ink", "Neon,sand", "ink")
    )
    assert sum(passed) == 36
    assert first == again
    assert first.pictures == {"ink": 12, "neon": 12, "sand": 12}
    assert several.settings.forget == ("neon", "sand")
    assert several.layers[-1].mean_cosine == pytest.approx(first.layers[-1].mean_cosine)
    assert first.layers[-1].mean_cosine < first.layers[-1].shuffled_mean_cosine


def test_the_command_writes_beside_other_files_and_never_over_them(cli, checkpoint, data, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    command = ("entanglement", data, "--forget=ink", f"--model={checkpoint}", "--pictures=12", "--rank=3")
    result = cli(*command, "--out", tmp_path, "--json")
    saved = (tmp_path / "entanglement.json").read_text()
    assert json.loads(result.stdout) == json.loads(saved)
    assert json.loads(saved)["format_version"] == 1
    assert {path.name for path in tmp_path.iterdir()} == FILES | {"notes.txt"}
    assert f"{Entanglement.model_validate_json(saved).layers[0].mean_cosine:.2f}" in cli(*command).stdout

    for out, message in ((tmp_path, "already holds"), (tmp_path / "notes.txt", "Cannot write to")):
        refused = cli(*command, "--seed=1", "--model=/no/such/model", "--out", out)
        assert refused.exit_code == 2
        assert message in refused.stderr
    assert (tmp_path / "entanglement.json").read_text() == saved
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_it_needs_no_classes_and_names_stay_text_in_the_plots(model, data, tmp_path):
    folders = {r"$\bad{$ <b>": data / "ink", "_under": data / "neon", "日本\x07": data / "sand"}
    ovdu.entanglement(folders, forget=[r"$\bad{$ <b>"], model=model, out=tmp_path, **SMALL)
    angles, vectors = (
        " ".join(ElementTree.parse(tmp_path / name).getroot().itertext()) for name in sorted(FILES)[1:]
    )
    assert all(name in angles for name in (r"$\bad{$ <b>", "_under", "日本"))
    assert r"$\bad{$ <b>" in vectors


def test_a_full_disk_leaves_no_part_of_the_result(model, data, tmp_path, monkeypatch):
    def write(path, content, write_bytes=Path.write_bytes):
        if ".json" in path.name:
            raise OSError(28, "No space left on device")
        write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write)
    with pytest.raises(ovdu.OvduError, match="No space left"):
        ovdu.entanglement(data, forget="ink", model=model, out=tmp_path, **SMALL)
    assert not any(tmp_path.iterdir())


def test_a_damaged_picture_is_skipped_with_a_warning(model, data, tmp_path):
    for domain in ("ink", "neon"):
        shutil.copytree(data / domain / "bars", tmp_path / domain)
    (tmp_path / "ink/000.png").write_text("no picture")
    result = ovdu.entanglement(tmp_path, forget="ink", model=model, rank=3)
    assert result.pictures == {"ink": 15, "neon": 16}
    assert "000.png" in result.warnings[0]


def test_a_broken_model_is_named(model, data):
    broken = replace(
        model.with_weights({model.tower.pool.probe: torch.full((1, 1, 32), torch.nan)}), name="bad"
    )
    with pytest.raises(ovdu.OvduError, match="'bad' gives non-finite"):
        ovdu.entanglement(data, forget="ink", model=broken, **SMALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forget": "inc"}, "Did you mean 'ink'"),
        ({"forget": ()}, "Name a domain"),
        ({"forget": "ink,neon,sand"}, "nothing is left"),
        ({"pictures": 10}, "Too few pictures: 10 to forget and 20"),
        ({"rank": 32}, "spans all 32 dimensions"),
        ({"rank": 0}, "Invalid value 0 for 'rank'"),
        ({"rnak": 2}, "Did you mean 'rank'"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(options, message, model, data, tmp_path):
    with pytest.raises(ovdu.OvduError, match=message):
        ovdu.entanglement(data, model=model, out=tmp_path / "out", **{"forget": "ink"} | options)
    assert not any(tmp_path.iterdir())
