import csv
import os
import shutil

import pytest

import ovdu
from ovdu.commands import scan as scanning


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


@pytest.mark.parametrize("cut", [0, 10, 3000, 3001, -1])
def test_a_killed_scan_goes_on_and_reads_no_picture_twice(cut, whole, gate_run, data, tmp_path, monkeypatch):
    (torn := tmp_path / "torn.csv").write_bytes(whole.read_bytes()[:cut])
    finished, read, examine = max(0, torn.read_bytes().count(b"\r\n") - 1), [], scanning.examine
    monkeypatch.setattr(scanning, "examine", lambda picture: read.append(picture) or examine(picture))
    ovdu.scan(gate_run, data, out=torn)
    assert rows_of(torn) == rows_of(whole)
    assert len(read) == len(rows_of(whole)) - finished


def test_shards_give_the_same_rows_in_files_of_their_own_or_in_one(whole, gate_run, data, tmp_path):
    for number in (1, 2, 3):
        for name in (number, "all"):
            assert ovdu.scan(gate_run, data, out=tmp_path / f"{name}.csv", shard=f"{number}/3").pictures
    assert rows_of(*tmp_path.glob("?.csv")) == rows_of(tmp_path / "all.csv") == rows_of(whole)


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
