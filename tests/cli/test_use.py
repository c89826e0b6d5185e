import json
import shutil

import pytest

from ovdu.data.pictures import require_readable
from ovdu.evaluation.outcomes import Outcomes
from tests.plain import load_plain
from tests.tiny import CLASSES, DOMAINS, write_data


@pytest.fixture
def printed(cli):
    def run(*arguments):
        result = cli(*arguments, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("other"), per_cell=2, seed=9)


def test_eval_scores_a_run_on_its_recorded_test_pictures_wherever_they_are(printed, run, data, tmp_path):
    for place in ([], [data], [shutil.copytree(data, tmp_path / "moved")]):
        scores = printed("eval", run.folder, *place)
        assert (scores["pictures"], scores["hm"]) == (len(run.split.test), run.after.hm)


def test_eval_scores_all_of_other_data(printed, run, checkpoint, other):
    assert printed("eval", run.folder, other)["forget"] == ["ink"]
    scores = printed("eval", checkpoint, other)
    assert (scores["pictures"], scores["hm"], list(scores["by_domain"])) == (24, None, list(DOMAINS))
    assert (
        printed("eval", checkpoint, other, "--forget", "Sand")["forget_accuracy"]
        == scores["by_domain"]["sand"]
    )
    assert printed("eval", checkpoint, other / "ink")["accuracy"] == scores["by_domain"]["ink"]


def test_eval_warns_of_pictures_that_the_edit_was_fitted_to(printed, run, data, other):
    fitted = (*run.split.train, *run.split.validation)
    (warning,) = printed("eval", run.folder / "model", data)["warnings"]
    assert f"fitted to, which flatter these figures ({len(fitted)})" in warning
    (warning,) = printed("eval", run.folder, data / "ink")["warnings"]
    assert f"({sum(picture.domain == 'ink' for picture in fitted)})" in warning
    assert printed("eval", run.folder, data)["warnings"] == []
    assert printed("eval", run.folder, other)["warnings"] == []


def test_eval_of_a_run_reads_other_class_names(printed, run, data, tmp_path):
    (tmp_path / "names.csv").write_text("class,name\nbars,dots\ndots,bars\n")
    for place in ([], [data]):
        scores = printed("eval", run.folder, *place, "--class-names", tmp_path / "names.csv")
        assert scores["by_cell"]["neon"]["bars"] == 0


def test_predict_gives_the_softmax_at_the_models_scale(printed, checkpoint, job, tmp_path):
    samples = job.split.test[::40]
    (tmp_path / "labels.txt").write_text("\r\n".join(CLASSES), encoding="utf-8-sig")
    files = [sample.picture.location for sample in samples]
    items = printed("predict", checkpoint, *files, "--labels", f"@{tmp_path / 'labels.txt'}")
    expected = load_plain(checkpoint).logits(samples).softmax(-1).tolist()
    for item, sample, row in zip(items, samples, expected, strict=True):
        assert (item["path"], item["label"]) == (sample.picture.location, sample.label)
        assert item["scores"] == pytest.approx(dict(zip(CLASSES, row, strict=True)), abs=1e-5)


def test_scan_lists_each_pictures_drift(printed, run, model, other):
    pictures = printed("scan", run.folder, other)["pictures"]
    ink, rest = ([p["drift"] for p in pictures if ("/ink/" in p["path"]) == side] for side in (True, False))
    assert (len(ink), len(rest)) == (8, 16)
    assert min(ink) > max(rest)
    samples = list(require_readable([picture["path"] for picture in pictures]))
    expected = Outcomes.of(*run.base_and_model(model, None), samples).forgotten.tolist()
    assert [picture["forgotten"] for picture in pictures] == expected
    assert {"/ink/" in picture["path"] for picture in pictures if picture["forgotten"]} == {True}


def test_inspect_counts_the_usable_pictures(printed, other, tmp_path):
    broken = shutil.copytree(other, tmp_path / "data") / "ink" / "bars" / "000.png"
    broken.write_bytes(b"")
    found = printed("inspect", tmp_path / "data")
    assert (found["domains"], found["classes"], found["images"]) == (list(DOMAINS), list(CLASSES), 23)
    assert found["skipped"] == [{"path": str(broken), "reason": "empty file"}]


def test_cache_shows_and_clears_what_a_command_left(printed, checkpoint, other, empty_cache):
    printed("eval", checkpoint, other)
    assert printed("cache")["entries"] == 24 + len(CLASSES)
    assert printed("cache", "--clear") == printed("cache") | {"folder": str(empty_cache), "bytes": 0}


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("eval {run}", "Forget accuracy"),
        ("eval {model} {data}", "Accuracy on neon"),
        ("predict {run} {data}/neon/dots --labels bars,dots", "000.png: dots"),
        ("scan {run} {data}", "of 24 pictures"),
        ("export {run} --dtype bfloat16 --out {out}", "Saved as bfloat16"),
        ("inspect {data}", "24 usable pictures"),
        ("cache", "entries"),
    ],
)
def test_each_command_ends_with_a_summary(cli, run, checkpoint, other, tmp_path, command, text):
    result = cli(
        *(word.format(run=run.folder, model=checkpoint, data=other, out=tmp_path) for word in command.split())
    )
    assert result.exit_code == 0
    assert text in result.stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("eval {model}", "No pictures were given"),
        ("eval {model} {data} --forget inc", "Did you mean 'ink'"),
        ("eval {model} --domain a={data}/ink --domain b={data}/sand", "no classes"),
        ("eval {data} {data}", "holds no model"),
        ("predict {model} {data}/absent.png --labels a,b", "no picture or folder"),
        ("predict {model} {model}/config.json --labels a,b", "not a picture"),
        ("predict {model} {data} --labels ,", "no labels"),
        ("scan {model} {data}", "not a run folder"),
        ("export {run} --dtype int8", "bfloat16, float16, float32"),
    ],
)
def test_a_mistake_gets_a_message(cli, run, checkpoint, other, command, message):
    result = cli(*(word.format(run=run.folder, model=checkpoint, data=other) for word in command.split()))
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
