"""From words to piles, and from piles to a checkpoint."""

import csv
import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import ovdu
from ovdu.sorting import cutting
from ovdu.sorting.cutting import _held_out_ridge, cut
from tests.tiny import DOMAINS

WORDS = {"describe": "ink", "unlike": "neon,sand"}


@pytest.fixture(autouse=True)
def _styles_that_the_tiny_text_tower_never_learned(monkeypatch):
    """A domain's word points along the axis that `tiny` taught for it. Other words fit no picture."""

    def styles(model, phrases):
        axes = torch.eye(model.text.width)
        return torch.stack(
            [
                0.1 * axes[2 + DOMAINS.index(each)]
                if each in DOMAINS
                else -0.1 * axes[0] + 0.1 * axes[12 + len(each) % 4]
                for each in phrases
            ]
        )

    monkeypatch.setattr(cutting, "styles", styles)


@pytest.fixture(scope="module")
def heap(data, tmp_path_factory):
    """One flat folder with meaningless names, and each name's true domain."""
    folder, truth = tmp_path_factory.mktemp("heap"), {}
    for path in data.rglob("*.png"):
        name = f"={hashlib.sha256(path.read_bytes()).hexdigest()[:8]}<b>.png"
        truth[Path(shutil.copy(path, folder / name)).name] = path.parts[-3]
    return folder, truth


def rows_of(manifest):
    return list(csv.DictReader(manifest.read_text().splitlines()))


def gone(run, folder):
    return {Path(each.path).name for each in ovdu.scan(run, folder).pictures if each.forgotten}


def inks(truth):
    return {name for name, domain in truth.items() if domain == "ink"}


def test_a_held_out_ridge_equals_refitting_without_each_picture():
    generator = torch.Generator().manual_seed(0)
    features, targets = (torch.randn(*shape, generator=generator).double() for shape in ((12, 3), (12,)))
    is_fitted, design = torch.arange(12) < 9, F.pad(features, (0, 1), value=1)
    for row, found in enumerate(_held_out_ridge(features, targets, is_fitted)):
        others = is_fitted & (torch.arange(12) != row)
        weights = torch.linalg.solve(
            design[others].T @ design[others] + torch.eye(4), design[others].T @ targets[others]
        )
        assert float(found) == pytest.approx(float(design[row] @ weights))


@pytest.mark.parametrize("seed", range(3))
def test_a_neighbouring_kind_that_also_fits_the_words_is_not_swallowed(seed):
    """Sketches fit "cartoon" as well as cartoons do, and only their own word a little better."""
    kinds, generator = torch.arange(300) % 3, torch.Generator().manual_seed(seed)
    logits = torch.tensor([[5.0, 0, 1], [5, 0, 6], [-4, 0, -4]])[kinds] + 0.7 * torch.randn(
        300, 3, generator=generator
    )
    embeddings = F.normalize(F.one_hot(kinds, 20) + 0.3 * torch.randn(300, 20, generator=generator), dim=1)
    describe, unlike, other = logits.double().split(1, 1)
    is_forget = cut(embeddings.double(), describe, describe, unlike, other, torch.zeros(300)) >= 0
    assert (is_forget != (kinds == 0)).sum() <= 6


def test_sort_writes_a_manifest_that_unlearn_reads_as_it_is(heap, deep_model, tmp_path):
    folder, truth = heap
    result = ovdu.sort(folder, out=tmp_path / "sorted", model=deep_model, **WORDS)
    rows = rows_of(result.manifest)
    assert {Path(row["path"]).name for row in rows if row["domain"] == "forget"} == inks(truth)
    assert [abs(float(row["score"])) for row in rows] == sorted(abs(float(row["score"])) for row in rows)
    assert "<b>.png" not in result.page.read_text()
    run = ovdu.unlearn(result.manifest, model=deep_model, out=tmp_path / "run")
    assert gone(run, folder) == inks(truth)
    assert [(gate.name, gate.describe) for gate in run.gates] == [("ink", ("ink",))]
    assert (run.coverage.pictures, run.coverage.wrong_side) == (
        sum(row["domain"] != "unsure" for row in rows),
        (),
    )
    assert any("the words' own answers" in note for note in run.notes)


def test_sorting_again_never_loses_a_corrected_manifest(heap, model, tmp_path):
    first = ovdu.sort(heap[0], out=tmp_path, model=model, **WORDS).manifest.read_bytes()
    manifest = ovdu.sort(heap[0], out=tmp_path, model=model, **WORDS).manifest
    assert manifest.read_bytes() == first
    manifest.write_bytes(first.replace(b",retain,", b",forget,", 1))
    with pytest.raises(ovdu.OvduError, match="was changed"):
        ovdu.sort(heap[0], out=tmp_path, model=model, **WORDS)


def test_a_manifest_from_a_spreadsheet_gives_the_same_checkpoint(heap, model, tmp_path):
    manifest = ovdu.sort(heap[0], out=tmp_path / "sorted", model=model, **WORDS).manifest
    rows = rows_of(manifest)
    lines = [";".join((row["path"], row["domain"].title(), row["score"].replace(".", ","))) for row in rows]
    (saved := tmp_path / "saved.csv").write_text(
        "\n".join(["My review", "Path;Domain;Score", ";;", *lines]), "utf-8-sig"
    )
    runs = [
        ovdu.unlearn(each, model=model, site="pool", out=tmp_path / each.stem) for each in (manifest, saved)
    ]
    assert runs[0].edited_fingerprint == runs[1].edited_fingerprint


def test_words_alone_give_a_checkpoint_whose_audit_is_of_the_held_out_fit(
    heap, deep_checkpoint_of, cli, tmp_path
):
    folder, truth = heap
    words = ("--describe", "ink", "--unlike", "neon,sand", "--forget", "takedown 7")
    printed = json.loads(
        cli(
            "unlearn", folder, *words, "--model", deep_checkpoint_of("siglip"), "--out", tmp_path, "--json"
        ).stdout
    )
    assert [gate["name"] for gate in printed["gates"]] == ["takedown 7"]
    assert gone(tmp_path, folder) == inks(truth)
    audit = ovdu.audit_model(tmp_path)
    assert audit.edited_fingerprint != printed["edited_fingerprint"]
    assert any("the fit that left the test pictures out" in warning for warning in audit.warnings)
    kept = next(name for name in truth if truth[name] == "sand")
    amended = ovdu.amend(tmp_path, must_keep=folder / kept, out=tmp_path.with_name("amended"))
    assert ovdu.audit_model(amended).drift.misses == amended.drift.misses == 0


def test_labels_overrule_the_words_and_a_wrong_one_is_listed(heap, data, model, tmp_path):
    shutil.copytree(heap[0], tmp_path / "data")
    (tmp_path / "data" / "ink").mkdir()
    sand = next(name for name, domain in heap[1].items() if domain == "sand")
    (tmp_path / "data" / sand).rename(tmp_path / "data" / "ink" / "sandy.png")
    run = ovdu.unlearn(
        tmp_path / "data", forget="ink", model=model, site="pool", out=tmp_path / "run", **WORDS
    )
    assert [(each.path, each.side) for each in run.coverage.wrong_side] == [("ink/sandy.png", "retain")]
    labelled = ovdu.unlearn(data, forget="ink", model=model, site="pool", out=tmp_path / "labelled", **WORDS)
    assert labelled.after.retain_accuracy > 90
    assert not any("own answers" in note for note in labelled.notes)


@pytest.mark.parametrize(
    ("domain", "amount"), [("sand", "nothing: 0 pictures to forget"), ("ink", "everything: 64 ")]
)
def test_words_that_match_nothing_or_everything_stop_with_a_page(domain, amount, data, model, tmp_path):
    with pytest.raises(ovdu.OvduError, match=f"almost {amount}.*run-review.review.html"):
        ovdu.unlearn(data / domain, model=model, site="pool", out=tmp_path / "run", **WORDS)
    assert [path.name for path in tmp_path.iterdir()] == ["run-review"]


def test_in_a_browser_two_pictures_are_moved_and_the_saved_file_is_unlearned(heap, model, tmp_path):
    browser, program = (
        shutil.which("chromium") or shutil.which("chromium-browser"),
        shutil.which("chromedriver"),
    )
    if not (browser and program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "There is no Chromium with its driver on PATH."
        )
    from selenium import webdriver
    from selenium.webdriver.support.wait import WebDriverWait

    result = ovdu.sort(heap[0], out=tmp_path / "sorted", model=model, **WORDS)
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    quiet = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    for flag in quiet + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path)})
    with webdriver.Chrome(options, webdriver.ChromeService(program)) as page:
        page.get(result.page.as_uri())
        first, second = page.find_elements("css selector", "#cards figure")[:2]
        assert page.execute_script("return arguments[0].querySelector('img').naturalWidth", first) == 32
        first.find_element("tag name", "img").click()
        second.send_keys("r" if second.get_attribute("data-pile") == "forget" else "f")
        page.find_element("id", "save").click()
        WebDriverWait(page, 60).until(lambda _: (tmp_path / "manifest.csv").exists())
    before, after = rows_of(result.manifest), rows_of(tmp_path / "manifest.csv")
    assert [old["domain"] != new["domain"] for old, new in zip(before, after, strict=True)][:3] == [
        True,
        True,
        False,
    ]
    run = ovdu.unlearn(tmp_path / "manifest.csv", model=model, site="pool", out=tmp_path / "run")
    forgotten, listed = gone(run, heap[0]), {each.path for each in run.coverage.wrong_side}
    for row in after[:2]:
        assert (Path(row["path"]).name in forgotten) == (row["domain"] == "forget") or row["path"] in listed
