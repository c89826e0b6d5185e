"""The command that a review page shows asks for what the user asked for."""

import html
import re
import shlex
from unittest.mock import patch

import pytest

import ovdu
from ovdu.commands.sort import unlearn_flags
from ovdu.data.pictures import loose_pictures, verify
from ovdu.domain.sorting import OneSidedSortError, PseudoLabel, SortedPictures
from ovdu.domain.vocabulary import Words
from ovdu.errors import OvduError


@pytest.fixture(scope="module")
def pictures(data):
    samples = verify(list(loose_pictures([data]))[:8])[0]
    places = {each: PseudoLabel("forget" if at % 2 else "retain", 0.0) for at, each in enumerate(samples)}
    return SortedPictures(places, Words(describe=("ink",)))


@pytest.mark.parametrize(
    "settings",
    [
        {"page_pictures": False, "forget": "takedown 7", "keep": ["my photos", "it's, too"], "model": "base"},
        {
            "forget": ["a, b", "@c"],
            "keep": "my photos",
            "general": "my photos",
            "say": "none",
            "device": "cpu",
        },
        {"false_alarm_percent": 1e-5, "augment": False, "seed": 3, "seen_fraction": None, "seen": []},
        {"templates": ['a "{}", é\\'], "sort_model": "base", "revision": "1", "test_per_cell": "all"},
        {"config": "settings.toml", "method": "gate"},
    ],
)
def test_the_pages_command_gives_the_same_settings_in_another_folder(
    settings, pictures, data, cli, tmp_path, monkeypatch
):
    for name in ("my photos", "it's, too", "base", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "settings.toml").write_text('page_pictures = false\nkeep = ["my photos"]\nseed = 5')
    monkeypatch.chdir(tmp_path)
    with patch(
        "ovdu.commands.unlearn.draw_job", side_effect=OneSidedSortError("Stopped.", pictures)
    ) as draw_job:
        with pytest.raises(OvduError, match=r"review\.html"):
            ovdu.unlearn(data, describe="ink", layout="heap", out="run", **settings)
        page = (tmp_path / "run-review/review.html").read_text()
        flags = html.unescape(re.search(r'id="saved-name"></span>(.*?)</code>', page)[1])
        monkeypatch.chdir("elsewhere")
        cli("unlearn", tmp_path / "run-review/manifest.csv", *shlex.split(flags))
    first, second = (call.args[0] for call in draw_job.call_args_list)
    models = {key: str(tmp_path / "base") for key in ("model", "sort_model") if key in settings}
    assert second.settings == first.settings.replace(describe=(), **models)
    assert second.method_settings == first.method_settings
    assert second.source.layout is None


def test_the_usual_settings_are_written_as_a_person_would_type_them():
    given = {"forget": ("scans",), "keep": ("/a b", "/c"), "page_pictures": False, "model": "(in memory)"}
    assert unlearn_flags(given) == (
        "--forget scans --keep '/a b' --keep /c --set page_pictures=false --model MODEL --out RUN"
    )


def test_a_sort_by_a_gated_run_leads_to_a_further_takedown_on_that_run(pictures, data, gate_run, tmp_path):
    with patch("ovdu.commands.sort.sort_pictures", return_value=pictures):
        flags = ovdu.sort(data, describe="ink", model=gate_run.folder, out=tmp_path).unlearn_flags
    assert shlex.split(flags) == ["--model", str(gate_run.folder), "--out", "RUN"]
