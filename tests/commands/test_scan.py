import csv
import os
import shutil
from itertools import islice

import pytest
from typer.testing import CliRunner

import ovdu
from ovdu.cli.app import app
from ovdu.commands import scan as scanning
from ovdu.commands.arguments import Scan


def rows_of(*files):
    return sorted(
        tuple(row.values()) for file in files for row in csv.DictReader(file.read_text().splitlines())
    )


@pytest.fixture(scope="module")
def whole(gate_run, data, tmp_path_factory):
    file = tmp_path_factory.mktemp("scan") / "whole.csv"
    ovdu.scan(gate_run, data, out=file)
    return file


def test_the_file_holds_what_python_gets(whole, gate_run, data):
    expected = ovdu.scan(gate_run, data).pictures
    assert ovdu.scan(gate_run, data, out=whole).pictures == expected
    assert {(row[0].split("/")[-3], *row[2:4]) for row in rows_of(whole)} == {
        ("ink", "true", "ink"),
        *((domain, "false", "") for domain in ("neon", "sand")),
    }


@pytest.mark.parametrize("cut", [10, 3000, -5])
def test_a_scan_goes_on_from_part_of_its_file_and_reads_no_picture_twice(
    cut, whole, gate_run, data, tmp_path, monkeypatch
):
    (torn := tmp_path / "torn.csv").write_bytes(whole.read_bytes()[:cut])
    finished, read, examine = torn.read_bytes().count(rows_of(whole)[0][-1].encode()), [], scanning.examine
    monkeypatch.setattr(scanning, "examine", lambda picture: read.append(picture) or examine(picture))
    ovdu.scan(gate_run, data, out=torn)
    assert rows_of(torn) == rows_of(whole)
    assert len(read) == len(rows_of(whole)) - finished


def test_shards_give_the_same_rows_in_files_of_their_own_or_in_one(whole, gate_run, data, tmp_path):
    for number in (1, 2, 3):
        for name in (number, "all"):
            assert ovdu.scan(gate_run, data, out=tmp_path / f"{name}.csv", shard=f"{number}/3").pictures
    assert rows_of(*tmp_path.glob("?.csv")) == rows_of(tmp_path / "all.csv") == rows_of(whole)


def test_a_resumed_scan_equals_a_fresh_one_after_files_changed_and_shards_overlapped(
    gate_run, data, tmp_path
):
    index, out = shutil.copytree(data / "sand" / "bars", tmp_path / "index"), tmp_path / "scan.csv"
    for shard in ("1/2", "1/3", None, "2/3"):
        ovdu.scan(gate_run, index, out=out, shard=shard)
    dates = (index / "000.png").stat()
    shutil.copy(data / "ink" / "bars" / "000.png", index / "000.png")
    os.utime(index / "000.png", ns=(dates.st_atime_ns, dates.st_mtime_ns))
    (index / "001.png").unlink()
    (index / "002.png").write_bytes(b"")
    (index / "more.zip").write_bytes(b"PK")

    resumed = ovdu.scan(gate_run, index, out=out)

    assert resumed == ovdu.scan(gate_run, index, out=tmp_path / "fresh.csv")
    assert out.read_bytes() == (tmp_path / "fresh.csv").read_bytes()
    assert [each.forgotten for each in resumed.pictures] == [True] + [False] * 13
    assert [each.reason for each in resumed.skipped] == ["empty file", "an archive; unpack it"]


def test_an_interrupted_scan_keeps_what_it_had_done(gate_run, data, tmp_path):
    stream = scanning.scanned(Scan(gate_run, data, out=tmp_path / "part.csv"))
    done = [each.path for each in islice(stream, 128)]
    stream.close()
    assert [row[0] for row in rows_of(tmp_path / "part.csv")] == done


def test_a_file_of_the_first_release_is_scanned_afresh(whole, gate_run, data, tmp_path):
    path, *_, model = rows_of(whole)[0]
    (old := tmp_path / "old.csv").write_text(f"path,drift,forgotten,gate,model\n{path},0.0,false,,{model}\n")
    ovdu.scan(gate_run, data, out=old)
    assert rows_of(old) == rows_of(whole)


def test_every_command_on_loose_pictures_lists_the_other_files(gate_run, data, tmp_path):
    shutil.copy(data / "ink" / "bars" / "000.png", tmp_path / "download")
    others = [tmp_path / f"{index}.pdf" for index in range(6)]
    for file in others:
        file.write_bytes(b"%PDF")
    found = ovdu.predict(gate_run, tmp_path, labels="bars,dots")
    assert (len(found), [each.path for each in found.skipped]) == (1, list(map(str, others)))
    for command in (["scan"], ["predict", "--labels", "bars,dots"]):
        said = CliRunner().invoke(app, [*command, str(gate_run.folder), str(tmp_path)]).stderr
        assert all(str(file) in said for file in others)


@pytest.mark.parametrize(
    "line", ["scan RUN caf\udce9", "ask M x.png --question \udce9", "unlearn D --forget a --out caf\udce9"]
)
def test_an_argument_in_another_encoding_is_refused_by_name(line):
    result = CliRunner().invoke(app, line.split())
    assert (result.exit_code, "\\udce9' is not UTF-8" in result.stderr) == (2, True)


def test_dask_gives_the_same_rows(whole, gate_run, data, tmp_path):
    from distributed import LocalCluster

    with LocalCluster(n_workers=1, processes=False, protocol="tcp", dashboard_address=None) as cluster:
        ovdu.scan(gate_run, data, out=tmp_path / "dask.csv", scheduler=cluster.scheduler_address)
        assert rows_of(tmp_path / "dask.csv") == rows_of(whole)


def test_another_runs_or_folders_file_is_left_alone(whole, run, gate_run, data, tmp_path):
    (notes := tmp_path / "notes.csv").write_text("my,own\nrows,here\n")
    before = whole.read_bytes(), notes.read_bytes()
    for arguments in ((run, data, whole), (gate_run, data / "ink", whole), (gate_run, data, notes)):
        with pytest.raises(ovdu.OvduError, match="Choose another --out"):
            ovdu.scan(*arguments[:2], out=arguments[2])
    assert (whole.read_bytes(), notes.read_bytes()) == before


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="There are no named pipes here.")
def test_odd_names_stay_text_and_a_pipe_is_skipped(gate_run, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("=1+1.png", 'a,"b"\n.png'):
        shutil.copy(data / "ink" / "bars" / "000.png", name)
    os.mkfifo("pipe.png")
    first, again = (ovdu.scan(gate_run, ".", out="rows.csv") for _ in range(2))
    assert first == again
    assert [each.path for each in first.pictures] == [f"{tmp_path}/=1+1.png", f'{tmp_path}/a,"b"\n.png']
    assert [each.reason for each in first.skipped] == ["not a regular file"]
