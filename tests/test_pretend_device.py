"""Every method and the audit, on a pretend accelerator that fails where tensors of two devices meet."""

import pytest
import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import ovdu
from ovdu.commands.execution import execute
from ovdu.commands.job import prepare_job
from ovdu.evaluation.audit.checks import examine
from ovdu.evaluation.audit.subject import Subject
from ovdu.methods.registry import _BUILT_IN_MODULES

PRETEND = torch.device("cpu", 1)


_CROSSING = ("copy_", "__set__", "grad", "backward", "_has_compatible_shallow_copy_type")


def storage(tensor):
    """Views and `torch.func`'s wrappers share it, so it carries the device."""
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return tensor.untyped_storage()


def tensors_in(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def is_far(tensor):
    return getattr(storage(tensor), "is_far", False)


def sent(tree):
    for tensor in tensors_in(tree):
        storage(tensor).is_far = True
    return tree


class Pretending(TorchFunctionMode):
    """Computes on the processor, under an accelerator's rules."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        # Indices and single numbers may come from the host.
        given = tensors_in(args[:1] if name in ("__getitem__", "__setitem__") else (args, kwargs))
        far = any(map(is_far, given))
        if far and function in (torch.Tensor.device.__get__, torch.Tensor.is_cpu.__get__):
            return PRETEND if function == torch.Tensor.device.__get__ else False
        if far and name in ("numpy", "__array__"):
            raise TypeError("A tensor on the device cannot become an array.")

        places = [
            each
            for each in (*args, *kwargs.values())
            if isinstance(each, torch.device) or (isinstance(each, str) and each == "cpu")
        ]
        if name in ("to", "cpu"):
            ends_far = name == "to" and (places[0] == PRETEND if places else is_far(given[-1]))
            moved = function(*args, **kwargs)
            made = moved if ends_far == is_far(args[0]) else moved.clone()
            return sent(made) if ends_far else made
        if far and name not in _CROSSING and any(each.ndim and not is_far(each) for each in given):
            raise RuntimeError(f"Tensors of two devices meet in {name}.")
        made = function(*args, **kwargs)
        ends_far = places[0] == PRETEND if places else far and name != "copy_"
        return sent(made) if ends_far else made


@pytest.fixture
def far_model(deep_checkpoint_of, monkeypatch):
    monkeypatch.setenv("OVDU_CACHE", "off")
    # Modes belong to a thread, and an accelerator is touched from one.
    monkeypatch.setattr(
        "ovdu.evaluation.embedding._in_threads", lambda work, items, *_, **__: map(work, items)
    )
    model = ovdu.load_model(deep_checkpoint_of("clip"), device="cpu")
    sent([*model.library.native.parameters(), *model.library.native.buffers(), model.readout.log_scale])
    with Pretending():
        yield model


def test_the_pretence_catches_a_tensor_that_was_left_behind(far_model):
    weight = next(iter(far_model.weights.values()))
    with pytest.raises(RuntimeError, match="two devices"):
        weight + torch.ones(weight.shape)
    assert (weight + torch.ones(weight.shape).to(far_model.device)).device == PRETEND


@pytest.mark.usefixtures("few_built_in_pictures", "few_served_pictures")
@pytest.mark.parametrize("method", _BUILT_IN_MODULES)
def test_every_method_and_the_audit_keep_their_devices_apart(method, far_model, data):
    settings = {"gate": {}, "distil": {"steps": 2, "pictures": 32}, "adu": {"epochs": 1, "prompt_depth": 2}}
    values = {"data": data, "forget": "ink", "shots": 4, "test_per_cell": 3, "method": method}
    result = execute(prepare_job(values | settings.get(method, {"steps": 2})), far_model, far_model)
    assert result.edited.fingerprint != far_model.fingerprint
    if method == "gate":
        assert len(examine(Subject.of(result.comparison), ["all"]).checks) == 12
