"""Every method and the audit, on a pretend accelerator that fails where tensors of two devices meet."""

from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map

import ovdu
from ovdu.audit.checks import examine
from ovdu.audit.subject import Subject
from ovdu.commands.execution import execute
from ovdu.commands.job import prepare_job
from ovdu.methods.registry import _BUILT_IN_MODULES

PRETEND = torch.device("cpu", 1)


class Far(torch.Tensor):
    """Computed on the processor, under an accelerator's rules."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function == torch.Tensor.device.__get__:
            return PRETEND
        if function == torch.Tensor.is_cpu.__get__:
            return False
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the device cannot become an array.")
        if name == "cpu":
            return args[0].as_subclass(torch.Tensor)
        # Indices and single numbers may come from the host, and copies may cross.
        checked = args[:1] if name in ("__getitem__", "__setitem__") else (args, kwargs)
        tensors = [each for each in tree_flatten(checked)[0] if isinstance(each, torch.Tensor)]
        if name not in _CROSSING and any(not isinstance(each, Far) and each.ndim for each in tensors):
            raise RuntimeError(f"Tensors of two devices meet in {name}.")
        return super().__torch_function__(function, types, args, kwargs)


_CROSSING = ("copy_", "to", "__set__", "_has_compatible_shallow_copy_type")


class Pretending(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        devices = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.device)]
        if not devices:
            return function(*args, **kwargs)
        args, kwargs = tree_map(
            lambda each: torch.device("cpu") if isinstance(each, torch.device) else each, (args, kwargs)
        )
        made = function(*args, **kwargs)
        return (
            made.as_subclass(Far if devices[0] == PRETEND else torch.Tensor)
            if isinstance(made, torch.Tensor)
            else made
        )


@pytest.fixture
def far_model(deep_checkpoint_of, monkeypatch):
    monkeypatch.setenv("OVDU_CACHE", "off")
    # Modes belong to a thread, and an accelerator is touched from one.
    monkeypatch.setattr(
        "ovdu.scoring.activations._in_threads", lambda work, items, *_, **__: map(work, items)
    )
    model = ovdu.load_model(deep_checkpoint_of("clip"), device="cpu")
    for module in model.library.native.modules():
        for held in (module._parameters, module._buffers):
            held.update(
                {name: each.detach().as_subclass(Far) for name, each in held.items() if each is not None}
            )
    readout = replace(model.readout, log_scale=model.readout.log_scale.detach().as_subclass(Far))
    with Pretending():
        yield replace(
            model,
            readout=readout,
            weights={name: each.as_subclass(Far) for name, each in model.weights.items()},
        )


def test_the_pretence_catches_a_tensor_that_was_left_behind(far_model):
    weight = next(iter(far_model.weights.values()))
    with pytest.raises(RuntimeError, match="two devices"):
        weight + torch.ones(weight.shape)
    assert (weight + torch.ones(weight.shape).to(far_model.device)).device == PRETEND


@pytest.mark.parametrize("method", [*_BUILT_IN_MODULES, "pool"])
def test_every_method_and_the_audit_keep_their_devices_apart(method, far_model, data):
    settings = {
        "gate": {},
        "pool": {"method": "gate", "site": "pool"},
        "adu": {"epochs": 1, "prompt_depth": 2},
    }
    values = {"data": data, "forget": "ink", "shots": 4, "test_per_cell": 3, "method": method}
    result = execute(prepare_job(values | settings.get(method, {"steps": 2})), far_model)
    assert result.edited.fingerprint != far_model.fingerprint
    if method == "gate":
        assert len(examine(Subject.of(result.comparison), ["all"]).checks) == 14
