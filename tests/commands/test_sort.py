"""From words to pseudo-labels, and from those to a checkpoint."""

import csv
import hashlib
import json
import shutil
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import pytest

import ovdu
from ovdu.commands.job import draw_job
from ovdu.commands.sort import read_takedown
from ovdu.config import DEFAULT_MODEL, SplitSettings
from ovdu.data.source import Source, read_catalogue
from ovdu.data.split import draw_split, restore_split
from ovdu.domain.manifest import manifest_text
from ovdu.methods.gate import amending
from ovdu.runs.folder import UNFINISHED
from ovdu.settings import Request, RunSettings

WORDS = {"describe": "ink", "unlike": "neon,sand"}


pytestmark = pytest.mark.usefixtures("style_words")


@pytest.fixture(scope="module")
def unsorted(data, tmp_path_factory):
    """One flat folder with meaningless names, and each name's true domain."""
    folder, truth = tmp_path_factory.mktemp("unsorted"), {}
    for path in data.rglob("*.png"):
        name = f"={hashlib.sha256(path.read_bytes()).hexdigest()[:8]}<b>.png"
        truth[Path(shutil.copy(path, folder / name)).name] = path.parts[-3]
    return folder, truth


@pytest.fixture(scope="module")
def sort_result(unsorted, deep_model, tmp_path_factory):
    return ovdu.sort(unsorted[0], out=tmp_path_factory.mktemp("sorted"), model=deep_model, **WORDS)


def rows_of(manifest):
    with manifest.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_rows(manifest, rows):
    with manifest.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return manifest


def read(manifest, **words):
    return read_takedown(
        Source.of(manifest), RunSettings.parse(words), lambda: pytest.fail("it was sorted again")
    )


def labels_of(unsorted):
    return {each.picture.location: (place.label, place.sorted_by) for each, place in unsorted.labels.items()}


def gone(run, folder):
    return {Path(each.path).name for each in ovdu.scan(run, folder).pictures if each.forgotten}


def inks(truth):
    return {name for name, domain in truth.items() if domain == "ink"}


def test_sort_writes_a_manifest_that_unlearn_reads_as_it_is(unsorted, sort_result, deep_model, tmp_path):
    (folder, truth), result = unsorted, sort_result
    rows = rows_of(result.manifest)
    assert {Path(row["path"]).name for row in rows if row["domain"] == "forget"} == inks(truth)
    assert [abs(float(row["score"])) for row in rows] == sorted(abs(float(row["score"])) for row in rows)
    assert str(result.styles) == "To forget: 64 ink. To retain: 64 neon, 64 sand."
    assert {row["style"] for row in rows if row["domain"] == "forget"} == {"ink"}
    assert "<b>.png" not in result.page.read_text()
    run = ovdu.unlearn(result.manifest, model=deep_model, out=tmp_path / "run")
    assert gone(run, folder) == inks(truth)
    assert [(gate.name, gate.describe) for gate in run.gates] == [("ink", ("ink",))]
    assert (run.coverage.pictures, run.coverage.wrong_side) == (
        sum(row["domain"] != "unsure" for row in rows),
        (),
    )
    assert any("the words' own answers" in note for note in run.notes)


def test_sorting_again_never_loses_a_corrected_manifest(unsorted, model, tmp_path):
    first = ovdu.sort(unsorted[0], out=tmp_path, model=model, **WORDS).manifest.read_bytes()
    manifest = ovdu.sort(unsorted[0], out=tmp_path, model=model, **WORDS).manifest
    assert manifest.read_bytes() == first
    manifest.write_bytes(first.replace(b",retain,", b",forget,", 1))
    with pytest.raises(ovdu.OvduError, match="was changed"):
        ovdu.sort(unsorted[0], out=tmp_path, model=model, **WORDS)
    manifest.unlink()
    (tmp_path / "review.html").write_text("mine")
    with pytest.raises(ovdu.OvduError, match="was changed"):
        ovdu.sort(unsorted[0], out=tmp_path, model=model, **WORDS)


def test_a_manifest_from_a_spreadsheet_gives_the_same_labels(sort_result, tmp_path):
    rows = rows_of(sort_result.manifest)
    lines = [
        ";".join((row["path"], row["domain"].title(), row["score"].replace(".", ","), row["style"]))
        for row in rows
    ]
    (saved := tmp_path / "saved.csv").write_text(
        "\r".join(["My review", "Path;Domain;Score;Style", ";;", *lines]), "utf-8-sig"
    )
    assert read(saved).pictures.labels == read(sort_result.manifest).pictures.labels


def test_a_manifest_carries_styles_and_may_lack_them(sort_result, tmp_path):
    unsorted, styles = read(sort_result.manifest).pictures, cycle(("x-ray", "", "=pen, ink"))
    places = {sample: replace(place, style=next(styles)) for sample, place in unsorted.labels.items()}
    (saved := tmp_path / "saved.csv").write_bytes(manifest_text(replace(unsorted, labels=places)).encode())
    assert read(saved).pictures.labels == places
    rows = rows_of(saved)
    assert {row.pop("style") for row in rows} == {"x-ray", "", "'=pen, ink"}
    unnamed = {sample: replace(place, style="") for sample, place in places.items()}
    assert read(write_rows(saved, rows)).pictures.labels == unnamed


def test_words_alone_give_a_checkpoint_and_its_sort(unsorted, deep_checkpoint_of, cli, tmp_path):
    folder, truth = unsorted
    words = ("--describe", "ink", "--unlike", "neon,sand", "--forget", "takedown 7")
    others = ("--model", deep_checkpoint_of("siglip"), "--set", "page_pictures=false", "--json")
    printed = json.loads(cli("unlearn", folder, *words, *others, "--out", tmp_path).stdout)
    assert [gate["name"] for gate in printed["gates"]] == ["takedown 7"]
    assert gone(tmp_path, folder) == inks(truth)
    assert len(rows_of(tmp_path / "manifest.csv")) == len(truth)
    assert ["data:image" in page.read_text() for page in tmp_path.glob("*.html")] == [False, False]


def test_labels_overrule_the_words(unsorted, data, deep_model, tmp_path):
    def sort(folder):
        return read_takedown(
            Source.of(folder), RunSettings.parse(WORDS | {"forget": "ink"}), lambda: deep_model
        )

    folder = Path(shutil.copytree(unsorted[0], tmp_path / "data"))
    (folder / "ink").mkdir()
    sand = next(name for name, domain in unsorted[1].items() if domain == "sand")
    sandy = (folder / sand).rename(folder / "ink/sandy.png")
    found = sort(folder).pictures
    assert labels_of(found)[str(sandy)] == ("forget", "label")
    assert found.most_doubtful_first()[0].name == "ink/sandy.png"
    assert sort(data).catalogue.classes


@pytest.mark.parametrize(
    ("domain", "amount"), [("sand", "nothing: 0 pictures to forget"), ("ink", "everything: 64 ")]
)
def test_words_that_match_nothing_or_everything_stop_with_a_page(domain, amount, data, deep_model, tmp_path):
    with pytest.raises(ovdu.OvduError, match=f"almost {amount}.*run-review.review.html"):
        ovdu.unlearn(data / domain, model=deep_model, out=tmp_path / "run", **WORDS)
    assert [path.name for path in tmp_path.iterdir()] == ["run-review"]


def test_a_run_that_fails_keeps_off_a_corrected_review_and_shows_no_picture_unless_it_may(
    data, deep_model, tmp_path
):
    (tmp_path / "run-review").mkdir()
    (mine := tmp_path / "run-review/manifest.csv").write_text("corrected")
    with pytest.raises(ovdu.OvduError, match=r"almost nothing.*run-review2.review.html"):
        ovdu.unlearn(data / "sand", model=deep_model, out=tmp_path / "run", page_pictures=False, **WORDS)
    assert mine.read_text() == "corrected"
    assert "data:image" not in (tmp_path / "run-review2/review.html").read_text()


@pytest.mark.parametrize(
    "words",
    [
        {"describe": "neon", "unlike": "sand"},
        {"describe": "ink,neon"},
        {"unlike": "sand"},
        WORDS | {"unlike": "photo"},
    ],
)
def test_other_words_on_a_sorted_manifest_are_refused(words, sort_result):
    with pytest.raises(ovdu.OvduError, match="already sorted, by --"):
        read(sort_result.manifest, **words)


@pytest.mark.parametrize(("kind", "sorts_for_itself"), [("siglip", True), ("clip", False)])
def test_the_default_model_sorts_for_a_clip(kind, sorts_for_itself, unsorted, deep_model_of, deep_model):
    request = Request.parse({"data": unsorted[0], **WORDS})
    with patch("ovdu.commands.job.load_model", return_value=deep_model) as load:
        job = draw_job(request, load=lambda: deep_model_of(kind))
    assert [call.args for call in load.call_args_list] == ([] if sorts_for_itself else [(DEFAULT_MODEL,)])
    assert job.sorted_pictures.counts["forget"] == list(unsorted[1].values()).count("ink")


def test_a_sorter_that_cannot_be_loaded_is_named_as_such(unsorted, deep_model, tmp_path):
    request = Request.parse({"data": unsorted[0], "sort_model": str(tmp_path), **WORDS})
    with pytest.raises(ovdu.OvduError, match="That model sorts by words"):
        draw_job(request, load=lambda: deep_model)


def test_the_same_words_may_be_said_again(sort_result):
    assert read(sort_result.manifest, describe="An Ink", unlike="sand,neon").name == "ink"


def test_whatever_sort_writes_is_read_again_with_a_reviewers_own_columns(unsorted, model, tmp_path):
    folder = Path(shutil.copytree(unsorted[0], tmp_path / "unsorted"))
    names = ["a\nb", "a\r\nb", "a\rb", "caf\u00e9", "cafe\u0301", ' "a", b;c ', "back\\slash", "a\u2028b"]
    for path, name in zip(sorted(folder.iterdir()), names, strict=False):
        path.rename(folder / f"{name}.png")
    manifest = ovdu.sort(folder, out=tmp_path / "sorted", model=model, **WORDS).manifest
    rows = rows_of(manifest)
    extra = {"label": "", "File": "x", "split": "soon", "note": "two\nlines", "class": "?"}
    write_rows(manifest, [extra | row for row in rows])
    found = read(manifest)
    assert labels_of(found.pictures) == {row["path"]: (row["domain"], "words") for row in rows}
    assert {Path(row["path"]) for row in rows} == set(folder.iterdir())
    split = draw_split(found.catalogue, SplitSettings(forget=found.forget))
    assert restore_split(split.record(), read_catalogue(found.source)).pictures == split.pictures


def test_every_correction_is_handed_over_and_holds_for_copies_and_the_unsure_are_listed(
    sort_result, tmp_path
):
    rows = sorted(rows_of(sort_result.manifest), key=lambda row: row["domain"])
    copy = rows[0] | {"path": str(shutil.copy(rows[0]["path"], tmp_path / "copy.png"))}
    rows[0]["domain"], rows[1]["domain"], rows[2]["domain"] = "Retain", "unsure", ""
    found = read(write_rows(tmp_path / "saved.csv", [*rows, copy]))
    assert [{each.picture.location for each in side} for side in found.pictures.corrected()] == [
        set(),
        {rows[0]["path"], copy["path"]},
    ]
    assert {each.path for each in found.catalogue.skipped if "unsure" in each.reason} == {
        rows[1]["path"],
        rows[2]["path"],
        *(row["path"] for row in rows if row["domain"] == "unsure"),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda lines: [*lines, lines[-1].replace(",forget,", ",retain,")],
            "retain here, and forget on line",
        ),
        (lambda lines: [lines[0], lines[-1].replace(",forget,", ",keep,")], "line 2: Unknown label 'keep'"),
        (lambda lines: [lines[0], f'{lines[1]},"to do', *lines[2:]], "line 2, has a stray quote"),
        (lambda lines: [lines[0], f'{lines[1]},"', f'{lines[2]},"', *lines[3:]], "line 2, has a stray quote"),
        (lambda lines: [f"{lines[0]},Domain", *lines[1:]], "two columns called domain"),
    ],
)
def test_a_manifest_that_could_mean_two_things_is_refused(change, message, sort_result, tmp_path):
    header, *lines = sort_result.manifest.read_text().splitlines()
    lines.sort(key=lambda line: ",forget," in line)
    (tmp_path / "saved.csv").write_text("\n".join(change([header, *lines])))
    with pytest.raises(ovdu.OvduError, match=message):
        read(tmp_path / "saved.csv")


def test_the_terminal_leads_to_the_corrected_manifest_and_the_same_model(unsorted, checkpoint, cli, tmp_path):
    words = ("--describe", "ink", "--unlike", "neon,sand")
    printed = cli("sort", unsorted[0], *words, "--model", checkpoint, "--out", tmp_path).stdout
    assert [line.split() for line in printed.splitlines() if "ovdu unlearn" in line] == [
        ["ovdu", "unlearn", "~/Downloads/corrected-DATE-TIME.csv", "--model", str(checkpoint), "--out", "RUN"]
    ]


@pytest.mark.parametrize("is_corrected", [False, True])
def test_a_killed_runs_manifest_outlives_the_runs_that_read_it(
    is_corrected, sort_result, deep_model, tmp_path
):
    out = Path(shutil.copytree(sort_result.manifest.parent, tmp_path / "run"))
    (out / UNFINISHED).touch()
    text = sort_result.manifest.read_bytes().replace(b",words,", b",user," if is_corrected else b",words,")
    (manifest := out / "manifest.csv").write_bytes(text)
    with pytest.raises(ovdu.OvduError, match="already sorted"):
        ovdu.unlearn(manifest, describe="sand", model=deep_model, out=out)
    if is_corrected:
        with pytest.raises(ovdu.OvduError, match=r"was changed.*Give it as DATA"):
            ovdu.unlearn(Path(rows_of(manifest)[0]["path"]).parent, model=deep_model, out=out, **WORDS)
        with patch.object(amending, "MOST_PINS", 10):  # far fewer than the corrections
            run = ovdu.unlearn(manifest, model=deep_model, out=out, **WORDS)
        assert run.coverage.wrong_side == ()
        assert not any("pins" in warning for warning in run.warnings)
    assert manifest.read_bytes() == text
    assert (out / "review.html").is_file()
