import json

import ovdu


def test_the_demo_runs_and_audits_both_methods_and_a_second_call_reuses_them(cli, checkpoint, tmp_path):
    command = ("demo", "--out", tmp_path / "demo", "--model", checkpoint)
    printed = json.loads(cli(*command, "--json").stdout)
    assert list(printed) == ["tms", "gate"]
    edits = [tmp_path / "demo" / method / "edit.safetensors" for method in printed]
    written = [path.stat().st_mtime_ns for path in edits]

    again = cli(*command)

    assert [path.stat().st_mtime_ns for path in edits] == written
    for method, outcome in printed.items():
        run = ovdu.open_run(tmp_path / "demo" / method)
        assert (run.settings.method, run.after.hm) == (method, outcome["after"]["hm"])
        assert outcome["audit"]["verdict"] in again.stdout
    assert "OpenMoji" in again.stdout


def test_the_demo_leaves_a_folder_of_other_files_alone(cli, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    result = cli("demo", "--out", tmp_path)
    assert result.exit_code == 2
    assert "thesis.txt" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]
