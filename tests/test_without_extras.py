"""The core alone, in a new process that can import only what `pip install .` would bring."""

import json
import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import ovdu
from tests.tiny import TMS

_SCRIPT = """
import json, logging, random, sys
import numpy, torch
import rich.style  # it draws one random number when it is imported

def process():
    generators = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return generators, logging.root.level, list(logging.root.handlers)

before = process()
import ovdu
from ovdu.cli.app import app

for name in ovdu.__all__:
    getattr(ovdu, name)
settings = json.loads(sys.argv[1])
run = ovdu.unlearn(out="run", **settings)
found = {"forgot": run.after.forget_accuracy < run.before.forget_accuracy, "untouched": process() == before}
features = {
    "open_clip": lambda: ovdu.load_model("open_clip:ViT-B-16/openai"),
    "imagenet": lambda: ovdu.evaluate(run, "imagenet"),
    "parquet": lambda: ovdu.inspect_data("pictures.parquet"),
    "scheduler": lambda: ovdu.sweep({"settings": settings}, out="sweep", scheduler="inproc://nowhere"),
}
for name, use in features.items():
    try:
        use()
    except ovdu.OvduError as error:
        found[name] = str(error).rpartition("run: ")[2]
found["heic"] = [each.reason.rpartition("run: ")[2] for each in ovdu.inspect_data({"phone": "phone"}).skipped]
with open("found.json", "w") as file:
    json.dump(found, file)
"""


def link_core(folder):
    """Fill `folder` with links to ovdu and to what it requires, directly or not."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    wanted, visited, links = list(map(Requirement, project["dependencies"])), set(), {}
    while wanted:
        requirement = wanted.pop()
        if (key := (requirement.name, *requirement.extras)) in visited:
            continue
        visited.add(key)
        installed = metadata.distribution(requirement.name)
        links |= {top: installed.locate_file(top) for top in {file.parts[0] for file in installed.files}}
        for each in map(Requirement, installed.requires or ()):
            if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *key[1:])):
                wanted.append(each)
    own = next(file.parts[0] for file in metadata.files("ovdu") if file.name == "METADATA")
    links |= {"ovdu": Path(ovdu.__file__).parent, own: metadata.distribution("ovdu").locate_file(own)}
    folder.mkdir()
    for name in links.keys() - {".."}:
        (folder / name).symlink_to(links[name])
    return folder


def test_the_core_works_in_silence_and_each_feature_names_its_install_command(data, checkpoint, tmp_path):
    (tmp_path / "pictures.parquet").write_bytes(b"PAR1")
    for wnid in ("n01440764", "n01443537"):
        (tmp_path / "imagenet" / wnid).mkdir(parents=True)
        (tmp_path / "imagenet" / wnid / "1.png").write_bytes((data / "ink/bars/000.png").read_bytes())
    for name in ("1.heic", "2.hif", "3.png"):
        (tmp_path / "phone").mkdir(exist_ok=True)
        content = (
            (data / "ink/bars/000.png").read_bytes() if "png" in name else b"\0\0\0\x18ftypheic" + bytes(32)
        )
        (tmp_path / "phone" / name).write_bytes(content)
    settings = {"data": str(data), "model": str(checkpoint), "forget": "ink", "seen_fraction": 1, **TMS}
    settings |= {"shots": 4, "test_per_cell": 2}
    command = [sys.executable, "-S", "-c", _SCRIPT, json.dumps(settings)]
    environment = os.environ | {"PYTHONPATH": str(link_core(tmp_path / "core")), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", ""), result.stderr
    assert json.loads((tmp_path / "found.json").read_text()) == {
        "forgot": True,
        "untouched": True,
        "open_clip": 'pip install ".[open-clip]"',
        "imagenet": 'pip install ".[open-clip]"',
        "parquet": 'pip install ".[datasets]"',
        "heic": ['pip install ".[heic]"'] * 2,
        "scheduler": 'pip install ".[dask]"',
    }
