import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from ovdu.errors import OvduError
from ovdu.models.edit import Edit, apply_saved_edit, read_edit_header, write_edit


@pytest.fixture
def edited(model):
    mlp = model.tower.pool.mlp
    sparse = model.weights[mlp.up.weight].clone()
    sparse[3, :2] = torch.tensor([1.5, -0.0])
    tensors = {mlp.up.weight: sparse, mlp.down.bias: model.weights[mlp.down.bias] + 1}
    return Edit(tensors, add_ons={"extra": torch.ones(4)}).apply(model)


@pytest.fixture
def file(model, edited, tmp_path):
    write_edit(tmp_path / "edit.safetensors", model, edited, range(0), reversible=False)
    return tmp_path / "edit.safetensors"


def test_the_file_keeps_only_what_changed_and_gives_the_same_bits(model, edited, file):
    loaded = apply_saved_edit(file, model)
    assert loaded.digests == edited.digests != model.digests
    assert_close(loaded.add_ons, edited.add_ons)
    assert file.stat().st_size < 2000


def test_another_base_is_refused(edited, file, model_of):
    for base in (model_of("clip"), edited):
        with pytest.raises(OvduError, match="another base model"):
            apply_saved_edit(file, base)


@pytest.mark.parametrize("length", [0, 4, 100, -1])
def test_a_truncated_file_is_refused(model, file, length):
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(OvduError, match="truncated"):
        apply_saved_edit(file, model)


@pytest.mark.parametrize("kind", ["index", "value", "whole", "add_on"])
def test_a_changed_tensor_is_noticed(model, file, kind):
    tensors, header = safetensors.torch.load(file.read_bytes()), read_edit_header(file)
    changed = {key: tensor + 10**6 for key, tensor in tensors.items() if key.startswith(kind)}
    safetensors.torch.save_file(tensors | changed, file, header)
    with pytest.raises(OvduError, match="damaged"):
        apply_saved_edit(file, model)


@pytest.mark.parametrize(
    ("header", "message"), [({"format_version": "99"}, "Upgrade"), (None, "did not write")]
)
def test_a_newer_or_foreign_file_is_refused(model, file, header, message):
    safetensors.torch.save_file({"a": torch.ones(1)}, file, header)
    with pytest.raises(OvduError, match=message):
        apply_saved_edit(file, model)


def test_an_edit_holds_only_finite_tensors_of_the_vision_tower(model):
    name, weight = next(iter(model.weights.items()))
    for tensors in ({"logit_scale": torch.ones(1)}, {name: weight[1:]}):
        with pytest.raises(OvduError, match="no such tensor"):
            Edit(tensors).apply(model)
    with pytest.raises(OvduError, match="non-finite"):
        Edit({name: weight / 0}).apply(model)
