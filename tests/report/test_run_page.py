import base64
import re
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from ovdu.domain.classifier import Styles
from ovdu.evaluation.comparison import GeneralScores
from ovdu.evaluation.evidence import Evidence, Finding
from ovdu.evaluation.outcomes import Outcome, Outcomes, mistakes_in
from ovdu.evaluation.predictions import Answers
from ovdu.report.pictures import choose_examples, examples, with_region
from ovdu.report.templating import without_folders
from tests.report.made_up import LIBRARY, audit, comparison, own_test, page, sample, text_of


@pytest.fixture(scope="module")
def shown():
    return comparison()


def test_the_answer_and_the_mistakes_come_first(shown):
    html = page(shown, audit(shown), warnings=["Retention suffered."])
    order = re.findall(r' id="([a-z-]+)"', html)
    assert order == [
        "answer",
        "evidence",
        "identity",
        "warnings",
        "mistakes",
        "examples",
        "accuracy",
        "heat-map",
        "audit",
    ]
    assert text_of(html, "warnings") == "Retention suffered. Accuracy on cat fell."
    assert f"HM {shown.before.scores.hm:.1f} {shown.after.scores.hm:.1f}" in text_of(html, "accuracy")
    assert text_of(html, "mistakes") == (
        "Mistakes sand to retain 2 lost (false positives). Red marks the patches that the model blanks. "
        "sand/yak/secret-3.jpg sand/yak/secret-2.jpg "
        "ink to forget 1 missed (false negatives). ink/cat/secret-0.jpg"
    )


def test_each_piece_of_evidence_says_what_it_found_against_any_use(shown):
    fault = Finding(question="probes", use="embeddings", passed=False, text="a probe reads 61%")
    found = Evidence(source="audit", weights="0", date="2027-01-02", checkpoint="f" * 64, findings=[fault])
    assert text_of(page(shown, evidence=[own_test(), found]), "evidence").endswith(
        f"undated no fault An audit 2027-01-02 {'f' * 12} faults A probe reads 61%."
    )


def test_a_run_without_gates_shows_its_styles(shown):
    styles = Styles(forget={"cartoon": 9}, retain={"photo": 7}, go=("cartoon", "anime"), stay=("sketch",))
    html = page(shown, method="distil", takedowns=[SimpleNamespace(name="drawn", styles=styles)])
    assert "Forgotten: cartoon, anime. Nearest retained: sketch." in text_of(html, "styles")
    assert text_of(html, "gates") is None


def test_the_worst_mistakes_are_listed_first():
    samples = [sample("ink", "cat", number) for number in range(6)]
    found = Outcomes(tuple(Outcome(left, left, 1, torch.zeros(1, 4)) for left in (0.5, 0.9, 1, 0.7, 0.3, 0)))
    for is_forget, order in ((True, "2130"), (False, "5403")):
        mistakes = mistakes_in(found, samples, torch.full([6], is_forget))
        assert "".join(each.name[-5] for each in mistakes) == order


def test_confident_mistakes_are_shown_with_their_answers(shown):
    assert text_of(page(shown), "misled") is None
    labels, confidence = shown.after.answers
    sure = replace(shown, after=replace(shown.after, answers=Answers(labels, confidence + 0.24)))
    vars(sure)["outcomes"] = shown.outcomes
    wrong = round(16 * (1 - shown.after.scores.forget_accuracy / 100))
    text = text_of(page(sure), "misled")
    assert f"{wrong} of the pictures to forget get a wrong class" in text
    assert text.count("99%") == min(wrong, 12) > 8
    assert text_of(page(sure, with_pictures=False), "misled") is None


def test_a_region_is_drawn_where_the_model_saw_it():
    """The processor crops the blue sides away, and the first token is the class token."""
    image = Image.new("RGB", (96, 32), "blue")
    image.paste("lime", (32, 0, 64, 32))
    drawn = with_region(image, "1" + "0100" + "0000" * 3, LIBRARY)
    patches = [drawn.getpixel((x, y)) for y in range(4, 32, 8) for x in range(4, 32, 8)]
    assert [colour != (0, 255, 0) for colour in patches] == [place == 1 for place in range(16)]


def test_an_audit_adds_its_verdict_and_checks(shown):
    found = audit(shown, "inconclusive")
    text = text_of(page(shown, found), "audit")
    for words in (found.verdict, found.reason, found.would_settle, found.with_embeddings, found.with_weights):
        assert words in text
    assert "Linear 97.5 93–99 61.2 54–67 25.0 n = 140 seen classes 97.5 93–99 44.4 37–50" in text
    assert "Too few pictures." in text


def test_the_heat_map_holds_each_cell_in_its_place():
    shown = comparison(per_cell=10)
    del shown.after.scores.by_cell["neon"]["dog"]
    vars(shown)["split"] = replace(shown.split, seen=("owl",))
    order = ["owl", "cat", "dog", "yak"]
    for title, reading in (("Before", shown.before), ("After", shown.after)):
        rows = [
            " ".join([domain, *(f"{cells[label]:.0f}" for label in order if label in cells)])
            for domain, cells in reading.scores.by_cell.items()
        ]
        assert " ".join([title, "Seen Unseen", *rows, *order]) in text_of(page(shown), "heat-map")


def test_examples_are_spread_and_do_not_depend_on_the_order_of_the_pictures(shown):
    split = shown.split
    chosen = [split.test[index] for index in choose_examples(split, forget=False)]
    assert Counter(sample.domain for sample in chosen) == {"neon": 3, "sand": 3}
    assert sum(sample.label in split.seen for sample in chosen) == 3
    assert {sample.label for sample in chosen} == set(split.classes)
    backwards = replace(split, test=split.test[::-1])
    assert [backwards.test[index] for index in choose_examples(backwards, forget=False)] == chosen


def test_a_blanked_example_gets_no_label_and_no_example_its_metadata(shown):
    for index, example in zip(choose_examples(shown.split, forget=True), examples(shown), strict=True):
        before, after = (
            f"{shown.split.classes[each.answers.labels[index]]}, 75%" for each in (shown.before, shown.after)
        )
        assert (example.before, example.after) == (before, "blanked" if index else after)
        assert b"taken at home" not in base64.b64decode(example.thumbnail.partition(",")[2])


def test_a_picture_that_vanished_is_counted_and_not_shown(shown):
    gone = [
        replace(each, picture=replace(each.picture, file=SimpleNamespace(read_bytes=bytes)))
        for each in shown.split.test
    ]
    moved = replace(shown, split=replace(shown.split, test=tuple(gone)))
    vars(moved)["outcomes"] = shown.outcomes
    assert "<img" not in page(moved)
    assert "1 missed" in text_of(page(moved), "mistakes")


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
        "selection": [{"forget": ["ink"], "settings": {"tau": n}} | trial for n, trial in enumerate(trials)],
    }
    html = page(shown, diagnostics=diagnostics)
    assert html.count("<svg") == 2
    assert text_of(html, "mask").endswith("12.5% in all. block 11 5.0% pool 20.0%")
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
