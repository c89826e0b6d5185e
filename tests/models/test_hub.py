"""Models by their hub id, from a stand-in for the hub that answers inside this process."""

import errno
import hashlib
import importlib
import shutil
import socket
import time

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils._http import default_client_factory, hf_request_event_hook

import ovdu
from ovdu.files import remove

NAME = "someone/tiny"
http = importlib.import_module(type(default_client_factory()).__module__.partition(".")[0])
"""Whichever library this release of the hub's client uses."""


class Hub:
    """`fault` is None, `no network`, `gated`, `private`, or `broken download`, which stops in the weights."""

    def __init__(self, folder):
        self.commits, self.fault = {"1" * 40: folder}, None

    def __call__(self, request):
        if self.fault == "no network":
            raise http.ConnectError("Network is unreachable")
        if self.fault == "private":
            return http.Response(401, headers={"X-Error-Code": "RepoNotFound"})
        path = request.url.path
        commit = next((commit for commit in self.commits if commit in path), max(self.commits))
        if "/tree/" in path:
            files = self.commits[commit].iterdir()
            return http.Response(
                200, json=[{"type": "file", "path": each.name, "size": 1, "oid": "0"} for each in files]
            )
        if path.startswith("/api/"):
            names = [{"rfilename": each.name} for each in self.commits[commit].iterdir()]
            return http.Response(200, json={"id": NAME, "sha": commit, "siblings": names})
        if self.fault == "gated":
            return http.Response(401, headers={"X-Error-Code": "GatedRepo"})
        name = path.rpartition("/")[2]
        file, headers = self.commits[commit] / name, {"X-Repo-Commit": commit}
        if not file.is_file():
            return http.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        headers |= {"ETag": hashlib.sha256(content).hexdigest(), "Content-Length": str(len(content))}
        if request.method == "HEAD":
            return http.Response(200, headers=headers)
        if self.fault == "broken download" and name.endswith(".safetensors"):
            self.fault = "no network"
            return http.Response(200, headers=headers, content=_cut_short(content))
        return http.Response(200, headers=headers, content=content)


def _cut_short(content):
    yield content[: len(content) // 2]
    raise http.ReadError("Connection reset by peer")


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    hub = Hub(checkpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between retries
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **_: pytest.fail(f"asked for {arguments}"))
    huggingface_hub.set_client_factory(
        lambda: http.Client(
            transport=http.MockTransport(hub), event_hooks={"request": [hf_request_event_hook]}
        )
    )
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.mark.parametrize("fault", ["no network", "broken download"])
def test_a_failed_download_is_explained_and_the_same_command_then_finishes(
    fault, hub, cli, data, model, tmp_path
):
    command = ["unlearn", data, "--forget", "ink", "--model", NAME, "--out", tmp_path / "run"]
    command += ["--shots", 1, "--test-per-cell", 1, "--method", "tms", "--set", "steps=1"]
    hub.fault = fault
    failed = cli(*command)
    assert failed.exit_code == 2
    assert "run the command again" in failed.stderr
    assert not (tmp_path / "run").exists()

    hub.fault = None
    assert cli(*command).exit_code == 0
    base = ovdu.open_run(tmp_path / "run").base
    assert (base.name, base.revision, base.fingerprint) == (NAME, "1" * 40, model.fingerprint)


@pytest.mark.parametrize("declared", [False, True], ids=["no network", "HF_HUB_OFFLINE"])
def test_a_model_that_was_downloaded_once_needs_no_network(declared, hub, model, monkeypatch):
    ovdu.load_model(NAME)
    hub.fault = "no network"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", declared)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waits for the network"))
    assert ovdu.load_model(NAME).fingerprint == model.fingerprint


@pytest.mark.parametrize(
    "error", [OfflineModeIsEnabled(), OSError(errno.EROFS, "Read-only file system", "refs")]
)
def test_a_cached_model_loads_whatever_stops_a_download(error, hub, model, monkeypatch):
    """Some releases of the client raise the first, where the cache lacks their list of the model's files."""

    def download(*arguments, local_files_only=False, **options):
        if not local_files_only:
            raise error
        return huggingface_hub.snapshot_download(*arguments, local_files_only=True, **options)

    ovdu.load_model(NAME)
    monkeypatch.setattr("ovdu.models.hub.snapshot_download", download)
    assert ovdu.load_model(NAME).fingerprint == model.fingerprint


def test_a_cache_that_another_release_filled_loads_offline(hub, model, tmp_path, monkeypatch):
    ovdu.load_model(NAME)
    remove(*(tmp_path / "hub").glob("*/trees"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ovdu.load_model(NAME).fingerprint == model.fingerprint


def test_an_unwritable_home_is_named_and_the_network_is_not_blamed(hub, tmp_path):
    (tmp_path / "hub").write_text("A file in the folder's place stops root too.")
    with pytest.raises(ovdu.OvduError, match=r"refuses .*hub.*HF_HOME moves that\.$"):
        ovdu.load_model(NAME)


def test_a_model_that_was_never_downloaded_is_explained_offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ovdu.OvduError, match="needs the network once"):
        ovdu.load_model(NAME)


@pytest.mark.parametrize("fault", ["gated", "private"])
def test_a_model_that_needs_a_login_says_so(fault, hub):
    hub.fault = fault
    with pytest.raises(ovdu.OvduError, match=r"needs a login.*hf auth login"):
        ovdu.load_model(NAME)


def test_a_converted_model_is_refused_by_its_format_and_not_downloaded(hub, tmp_path):
    hub.commits["1" * 40] = folder = tmp_path / "converted"
    folder.mkdir()
    (folder / "model-q8.gguf").write_bytes(b"GGUF")
    for name in (NAME, folder, folder / "model-q8.gguf"):
        with pytest.raises(ovdu.OvduError, match="in GGUF format"):
            ovdu.load_model(name)
    assert not list((tmp_path / "hub").rglob("*.gguf"))


@pytest.mark.parametrize("kind", ["siglip", "open_clip"])
def test_one_form_of_the_weights_is_downloaded_and_is_enough_offline(
    kind, hub, checkpoint_of, model_of, tmp_path
):
    hub.commits["1" * 40] = folder = shutil.copytree(checkpoint_of(kind), tmp_path / "both")
    for name in ("pytorch_model.bin", "open_clip_pytorch_model.bin", "modeling.py", "unused.json"):
        (folder / name).write_text(name)
    assert ovdu.load_model(NAME).revision == "1" * 40
    snapshot = next((tmp_path / "hub").glob("*/snapshots/*"))
    assert not [*snapshot.glob("*.bin"), *snapshot.glob("*.py")]
    (snapshot / "unused.json").unlink()  # as if transformers had filled the cache
    hub.fault = "no network"
    assert ovdu.load_model(NAME).fingerprint == model_of(kind).fingerprint


def test_a_run_keeps_its_base_when_the_hub_moves_on(hub, data, checkpoint_of, tmp_path):
    run = ovdu.unlearn(
        data, forget="ink", model=NAME, out=tmp_path / "run", shots=1, test_per_cell=1, method="tms", steps=1
    )
    hub.commits["2" * 40] = checkpoint_of("clip")
    assert ovdu.load_model(NAME).fingerprint != run.base.fingerprint
    assert ovdu.export(run).sha256 == run.checkpoint.sha256


def test_a_replay_keeps_the_revision_until_another_model_is_given(
    hub, cli, data, model, checkpoint_of, tmp_path
):
    first, second, third = (tmp_path / name for name in "abc")
    ovdu.unlearn(data, forget="ink", model=NAME, out=first, shots=1, test_per_cell=1, method="tms", steps=1)
    hub.commits["2" * 40] = checkpoint_of("clip")
    assert cli("unlearn", "--config", first, "--out", second).exit_code == 0
    assert ovdu.open_run(second).base.fingerprint == model.fingerprint
    assert cli("unlearn", "--config", second, "--model", NAME, "--out", third).exit_code == 0
    assert ovdu.open_run(third).base.revision == "2" * 40


def test_a_plan_runs_on_the_revision_that_it_names(hub, data, model, checkpoint_of, tmp_path):
    hub.commits["2" * 40] = checkpoint_of("clip")
    settings = {"data": data, "forget": "ink", "shots": 1, "test_per_cell": 1, "steps": 1}
    ovdu.sweep({"settings": settings | {"model": NAME, "revision": "1" * 40}}, out=tmp_path / "sweep")
    (job,) = (tmp_path / "sweep/jobs").iterdir()
    assert ovdu.open_run(job).base.fingerprint == model.fingerprint
