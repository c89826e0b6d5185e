"""The emulated forms against the real ones, where a CPU has them."""

import copy
import warnings

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnxconverter_common.float16 import convert_float_to_float16
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from ovdu.models.forms import FORMS
from ovdu.models.tokens import Tokens
from tests.tiny import KINDS

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@pytest.fixture(scope="module")
def pixels():
    return torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def embed(module, pixels):
    if hasattr(module, "encode_image"):
        return module.encode_image(pixels)
    return module.get_image_features(pixel_values=pixels).pooler_output


def distance(ours, theirs):
    return float((ours.float() - theirs.float()).norm())


@torch.no_grad()
def through(name, function, *inputs):
    with FORMS[name].running():
        return function(*inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_every_form_runs_ovdus_tower_as_it_runs_the_librarys(model_of, pixels, kind):
    model = model_of(kind)
    exact = embed(model.library.native, pixels)
    for name in FORMS:
        theirs = through(name, embed, model.library.native, pixels)
        ours = through(name, model.forward, Tokens.of(pixels)).embedding
        least, most = sorted(distance(each, exact) / exact.norm() for each in (ours, theirs))
        assert most < 1e-5 if name == "fp32" else 1e-5 < least <= most < min(8 * least, 0.5), name


@pytest.mark.parametrize("name", HALVES)
@pytest.mark.parametrize("kind", ["clip", "open_clip"])
def test_half_precision_rounds_as_torch_does(model_of, pixels, kind, name):
    """Through a stem and a block. Rounding in other places would be 1.4 times as far as not rounding."""
    module, dtype = model_of(kind).library.native, HALVES[name]

    def first_block(module, pixels):
        found = []
        block = next(each for name, each in module.named_modules() if name[:3] == "vis" and name[-2:] == ".0")
        with block.register_forward_hook(lambda *call: found.append(call[-1])):
            embed(module, pixels)
        return found[0]

    exact = first_block(module, pixels)
    with torch.autocast("cpu", dtype):
        mixed = first_block(module, pixels)
    whole = first_block(copy.deepcopy(module).to(dtype), pixels.to(dtype))
    for form, real in {f"{name}-autocast": mixed, name: whole}.items():
        emulated = through(form, first_block, module, pixels)
        assert emulated.dtype == real.dtype
        assert distance(emulated, real) < 0.7 * distance(exact, real), form


def in_onnx(module, inputs, convert, folder):
    source, target = folder / "fp32.onnx", folder / "converted.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (inputs,), source, input_names=["inputs"], dynamo=False)
        convert(source, target)
    return torch.as_tensor(onnxruntime.InferenceSession(target).run(None, {"inputs": inputs.numpy()})[0])


@torch.no_grad()
def test_int8_rounds_as_onnx_runtime_does(pixels, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Flatten(2), nn.GELU(), nn.Linear(64, 1))
    # Without VNNI, the kernel adds pairs of products in 16 bits, which must not saturate here.
    module[3].weight[:, ::2] = 0
    real = in_onnx(module, pixels, quantize_dynamic, tmp_path)
    assert distance(through("int8", module, pixels), real) < 0.1 * distance(module(pixels), real)


@torch.no_grad()
def test_onnx_fp16_clips_weights_as_the_converter_does(tmp_path):
    def convert(source, target):
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)

    module, inputs = nn.Linear(2, 2), torch.tensor([[[0.5, 0.0]]])
    module.weight.copy_(torch.tensor([[3e4, 0], [0, 0]]))
    module.bias.copy_(torch.tensor([0, -2e4]))
    real = in_onnx(module, inputs, convert, tmp_path)
    assert through("onnx-fp16", module, inputs).tolist() == real.tolist() == [[[5e3, -1e4]]]


@pytest.mark.parametrize(
    ("name", "value", "weight", "expected"),
    [
        ("tf32", 1 + 2**-12, 2.0**20 + 2**10, 2**20 + 2**10),
        ("fp16-products", 1 + 2**-12, 1, 1),
        ("fp16-products", 512, 512, 512**2),
        ("fp16-products", 1e5, 1, torch.inf),
        ("fp16-autocast", 512, 512, torch.inf),
        ("bf16-autocast", 513, 512, 512**2),
    ],
)
def test_where_a_product_rounds_and_overflows(name, value, weight, expected):
    assert through(name, F.linear, torch.tensor([[value * 1.0]]), torch.tensor([[weight * 1.0]])) == expected


def test_nf4_has_its_published_levels_in_each_run_of_64():
    matrix = torch.cat([torch.linspace(-1, 1, 64), torch.linspace(-8, 8, 64)])[None]
    small, large = through("nf4", F.linear, torch.eye(128), matrix).view(2, 64)
    assert len(small.unique()) == 16
    assert small.unique()[[1, 7, 8, 14]].tolist() == pytest.approx([-0.6962, 0, 0.0796, 0.7230], abs=5e-4)
    assert torch.equal(large, 8 * small)


def test_a_norm_that_squares_in_fp16_gives_its_bias_from_256_on():
    inputs, bias = torch.tensor([[255.0, -255], [256, -256]]), torch.tensor([3.0, 5])
    found = through("fp16-norms", lambda: F.layer_norm(inputs, (2,), weight=torch.ones(2), bias=bias))
    assert found.tolist() == [[4, 4], [3, 5]]


def test_double_quantisation_spoils_a_small_scale_beside_large_ones():
    matrix = torch.tensor([1e-3, 1, 2, 5]).repeat_interleave(64)[None]
    single, double = (
        through(name, F.linear, torch.eye(256), matrix)[::64, 0] for name in ("nf4", "nf4-double")
    )
    assert single.tolist() == pytest.approx([1e-3, 1, 2, 5], rel=1e-3)
    assert double[1:].tolist() == pytest.approx([1, 2, 5], rel=0.02)
    assert abs(double[0] - 1e-3) > 1e-3


def test_fp8_scales_each_token_alone_and_a_matrix_whole():
    values = torch.tensor([[448.0, 17.5], [448 / 2**20, 17.5 / 2**20]])
    assert through("fp8", F.linear, values, torch.eye(2))[:, 1].tolist() == [18, 18 / 2**20]
    assert through("fp8", F.linear, torch.eye(2), values)[1].tolist() == [18, 0]
