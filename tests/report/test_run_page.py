import base64
import re
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import pytest
import torch

from ovdu.audit.results import Verdict
from ovdu.report.gallery import choose_examples, examples
from ovdu.report.redaction import without_folders
from ovdu.scoring.general import GeneralScores
from tests.report.made_up import audit, comparison, page, text_of


@pytest.fixture(scope="module")
def shown():
    return comparison()


def test_the_verdict_and_the_figures_come_first(shown):
    html = page(shown, warnings=["Retention suffered."])
    assert "Not audited yet" in text_of(html, "verdict")
    for key in ("forget_accuracy", "retain_accuracy", "hm"):
        before, after = getattr(shown.before.scores, key), getattr(shown.after.scores, key)
        assert f"{before:.1f} → {after:.1f}" in text_of(html, "headline")
    assert text_of(html, "warnings") == "Retention suffered."
    order = re.findall(r' id="(verdict|headline|warnings|heat-map|examples|embeddings|checks)"', html)
    assert order == ["verdict", "headline", "warnings", "heat-map", "examples", "embeddings"]


@pytest.mark.parametrize("verdict", get_args(Verdict))
def test_an_audit_adds_its_verdict_damage_and_checks(shown, verdict):
    found = audit(shown, verdict)
    html = page(shown, found)
    for words in (verdict, found.reason, found.would_settle or "", found.with_embeddings, found.with_weights):
        assert words in text_of(html, "verdict")
    assert text_of(html, "warnings") == found.damage[0]
    checks = text_of(html, "checks")
    assert (
        "Linear 97.5 93–99 61.2 54–67 25.0 140 97.5 → 44.4 93–99 → 37–50 97.5 → 77.7 93–99 → 71–84" in checks
    )
    assert "Too few pictures." in checks


def test_the_heat_map_holds_each_cell_in_its_place():
    shown = comparison(per_cell=10)
    del shown.after.scores.by_cell["neon"]["dog"]
    shown = replace(shown, split=replace(shown.split, seen=("owl",)))
    order = ["owl", "cat", "dog", "yak"]
    for title, reading in (("Before", shown.before), ("After", shown.after)):
        rows = [
            " ".join([domain, *(f"{cells[label]:.0f}" for label in order if label in cells)])
            for domain, cells in reading.scores.by_cell.items()
        ]
        assert " ".join([title, "Seen Unseen", *rows, *order]) in text_of(page(shown), "heat-map")


def test_without_classes_it_gives_misses_false_alarms_and_drift():
    shown = comparison(classes=(), per_cell=30)
    html = page(shown)
    headline = text_of(html, "headline")
    assert "Misses 0.0% Of 30" in headline
    assert (
        f"False alarms 0.0% Of 60 held-out retain pictures. At most {100 * (1 - 0.05 ** (1 / 60)):.1f}%"
        in headline
    )
    assert "Drift 1.0000" in headline
    assert text_of(html, "heat-map") is None
    assert Counter(re.findall(r"(forgotten|kept) cosine", text_of(html, "examples"))) == {
        "forgotten": 6,
        "kept": 6,
    }


def test_examples_are_spread_and_do_not_depend_on_the_order_of_the_pictures(shown):
    split = shown.split
    chosen = [split.test[index] for index in choose_examples(split, forget=False)]
    assert Counter(sample.domain for sample in chosen) == {"neon": 3, "sand": 3}
    assert sum(sample.label in split.seen for sample in chosen) == 3
    assert {sample.label for sample in chosen} == set(split.classes)
    backwards = replace(split, test=split.test[::-1])
    assert [backwards.test[index] for index in choose_examples(backwards, forget=False)] == chosen


def test_an_example_shows_its_own_answers_and_none_of_its_metadata(shown):
    for example in examples(shown, forget=True):
        index = shown.split.test.index(example.sample)
        assert example.before.label == shown.split.classes[shown.before.answers.labels[index]]
        assert example.after.label == shown.split.classes[shown.after.answers.labels[index]]
        assert b"taken at home" not in base64.b64decode(example.thumbnail.partition(",")[2])


def test_a_picture_that_vanished_is_left_out(shown):
    test, index = list(shown.split.test), choose_examples(shown.split, forget=True)[0]
    test[index] = replace(
        test[index], picture=replace(test[index].picture, file=SimpleNamespace(read_bytes=bytes))
    )
    assert page(replace(shown, split=replace(shown.split, test=tuple(test)))).count("<img") == 11


def test_without_pictures_there_are_no_file_names(shown):
    told = {
        "warnings": ["Skipped pictures (1): /data/ink/secret-9.jpg: damaged (truncated)."],
        "diagnostics": {"hardest": ["secret-8.jpg"], "rounds": 3},
    }
    assert {"secret-0", "secret-8", "secret-9"} <= set(re.findall(r"secret-\d", page(shown, **told)))
    html = page(shown, with_pictures=False, **told)
    assert "secret" not in html
    assert "<img" not in html
    assert text_of(html, "warnings") == "Skipped pictures (1)."
    assert "rounds 3" in text_of(html, "settings")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Lines of /home/some one/my data/a.txt that are odd", "Lines of a.txt that are odd"),
        ("Skipped (2): /a/b.png: empty, /c/d/e.png: empty.", "Skipped (2): b.png: empty, e.png: empty."),
        ("--keep /a/b and /c/d", "--keep b and d"),
        ("at C:\\Users\\some one\\cache (full)", "at cache (full)"),
        ("at \\\\server\\share\\cache", "at cache"),
        ("'/a/b/c.png'", "'c.png'"),
        (
            "ink/cat/1.png, <domain>/<class>/<file> and a / b / c",
            "ink/cat/1.png, <domain>/<class>/<file> and a / b / c",
        ),
        ("google/siglip 3/4", "google/siglip 3/4"),
    ],
)
def test_absolute_paths_lose_their_folders(message, expected):
    assert without_folders(message) == expected


def test_no_part_of_the_page_names_a_folder(shown):
    path = "/home/some one/set"
    general = GeneralScores(data=path, pictures=9, before=80, after=70, median_cosine=1)
    told = {
        "base": path,
        "warnings": [f"General accuracy suffered: {path} fell."],
        "general": [general],
        "settings": {"Method": {"table": {"file": path}}},
        "diagnostics": {path: [path], "curves": {path: [1]}},
    }
    for method in (f"{path}.py:mine", None):
        html = page(shown, audit(shown), method=method, **told)
        assert "some one" not in html
    assert "set (9 pictures) 80.0 70.0 −10.0" in text_of(html, "accuracy")


def test_the_built_in_diagnostics_are_drawn(shown):
    trials = [{"hm": 40}, {"hm": 70}, {"hm": 70}, {"error": "The mask is empty."}]
    diagnostics = {
        "curves": {"total": [3, None, 1], "single": [2]},
        "mask_density": 12.5,
        "mask_density_by_layer": {"block 11": 5, "pool": 20},
        "detector": {"misses": 1.5, "false_alarms": 0.5, "false_alarms_upper_bound": 4, "penalty": 0.01},
        "selection": [{"forget": ["ink"], "settings": {"tau": n}} | trial for n, trial in enumerate(trials)],
    }
    html = page(shown, diagnostics=diagnostics)
    assert html.count("<svg") == 3 + 2
    assert text_of(html, "mask").endswith("12.5% in all. block 11 5.0% pool 20.0%")
    assert text_of(html, "detector").endswith("Misses 1.5% False alarms 0.5% Their upper 95% bound 4.0%")
    assert text_of(html, "selection").endswith("tau = 3 for ink The mask is empty.")
    assert re.findall(r'class="chosen">\s*<th>tau = (\d)', html) == ["1"]
    assert text_of(html, "settings") is None


@pytest.mark.parametrize(
    "value", ["text", -1, [1, [2, None]], {"a": [1e308, -1e308]}, {"a": []}, [0.5] * 10**5]
)
def test_a_method_may_record_anything_under_any_name(shown, value):
    keys = ("curves", "mask_density", "mask_density_by_layer", "detector", "selection", "others", "mine")
    listed = text_of(page(shown, diagnostics=dict.fromkeys(keys, value)), "settings")
    assert set(keys) <= set(listed.split())
    assert len(listed) < 3000


@pytest.mark.filterwarnings("error")
def test_two_pictures_with_one_embedding_make_a_page():
    shown = comparison(classes=(), domains=("ink", "neon"), per_cell=1)
    same = replace(shown.before, embeddings=torch.full((2, 16), 0.25))
    assert "Misses 100.0%" in text_of(page(replace(shown, before=same, after=same)), "headline")
