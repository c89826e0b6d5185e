"""The forms in which a vision tower is served: half precision, quantised, or a mix.

    with FORMS["bf16"].running():
        tokens = tower(pixels)  # any fp32 tower: ovdu's, or its library's own

Matrix products are emulated: their inputs and result are rounded, and the kernel runs in fp32. Half-precision
hardware does the same, and a CPU without it is six times slower at real half precision. All other operations
run in the dtype that their inputs then have, so they overflow wherever the real form does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32
from torch.overrides import TorchFunctionMode

Rounding = Callable[[Tensor], Tensor]
"""It takes and returns fp32."""


def _exact(values: Tensor) -> Tensor:
    return values


def _fp16(values: Tensor) -> Tensor:
    return values.half().float()


def _tf32(values: Tensor) -> Tensor:
    """fp32's range with fp16's precision: the last 13 bits go."""
    return ((values.view(torch.int32) + 2**12) & -(2**13)).view(float32).where(values.isfinite(), values)


def _scaled(values: Tensor, largest: Tensor, rounding: Rounding, top: float = 1) -> Tensor:
    """Scale so that `largest` becomes `top`, round, and scale back."""
    scale = (largest / top).clamp(min=torch.finfo(float32).tiny)
    return rounding(values / scale) * scale


def _int8(matrix: Tensor) -> Tensor:
    return _scaled(matrix, matrix.abs().max(), torch.round, 127)


def _uint8(values: Tensor) -> Tensor:
    """255 steps over the range of the whole batch, one of which falls on zero."""
    return _scaled(values, values.max().clamp(min=0) - values.min().clamp(max=0), torch.round, 255)


def _e4m3(values: Tensor) -> Tensor:
    return values.cpu().to(torch.float8_e4m3fn).float().to(values.device)  # MPS lacks the type


def _fp8(matrix: Tensor) -> Tensor:
    return _scaled(matrix, matrix.abs().max(), _e4m3, 448)


def _fp8_by_token(values: Tensor) -> Tensor:
    return _scaled(values, values.abs().amax(-1, keepdim=True), _e4m3, 448)


def _nearest(levels: Tensor, values: Tensor) -> Tensor:
    levels = levels.to(values.device)
    return levels[torch.bucketize(values, (levels[1:] + levels[:-1]) / 2)]


def _in_blocks(values: Tensor, length: int) -> Tensor:
    return F.pad(values.flatten(), (0, -values.numel() % length)).view(-1, length)


def _nf4(matrix: Tensor, scales: Rounding = _exact) -> Tensor:
    """16 quantiles of a normal distribution, scaled to each block of 64 values (Dettmers et al., 2023)."""
    below, above = (torch.special.ndtri(torch.linspace(0.5, 0.9677083, count)) for count in (8, 9))
    levels, blocks = torch.cat([-below.flip(0), above[1:]]) / above[-1], _in_blocks(matrix, 64)
    largest = blocks.abs().amax(1, keepdim=True)
    rounded = _nearest(levels, blocks / largest.clamp(min=torch.finfo(float32).tiny)) * scales(largest)
    return _fp16(rounded.flatten()[: matrix.numel()].view(matrix.shape))


def _dynamic_8_bits(scales: Tensor) -> Tensor:
    """Double quantisation: the scales less their mean, in blocks of 256. Each decade has twice the levels."""
    middles = ((torch.arange(2**decade) + 0.5) / 2**decade for decade in range(7))
    sizes = torch.cat([10.0 ** (decade - 6) * (0.1 + 0.9 * each) for decade, each in enumerate(middles)])
    levels = torch.cat([-sizes.flip(0), torch.zeros(1), sizes, torch.ones(1)])
    blocks = _in_blocks(scales - scales.mean(), 256)
    rounded = _scaled(blocks, blocks.abs().amax(1, keepdim=True), partial(_nearest, levels))
    return rounded.flatten()[: len(scales), None] + scales.mean()


@dataclass(frozen=True)
class Form:
    used_by: str
    products: torch.dtype = float32
    """The dtype of the inputs, bias and result of matrix products and convolutions."""
    rest: torch.dtype = float32
    """The dtype of the norms and of every other weight."""
    factors: Rounding = _exact
    """How the kernel rounds both inputs of any matrix product."""
    matrices: Rounding = _exact
    activations: Rounding = _exact
    """`matrices` quantises the weights of the `layers`, and `activations` their inputs."""
    layers: tuple[str, ...] = ("linear",)
    largest_weight: float | None = None
    fuses_attention: bool = True
    """A fused kernel keeps the scores in fp32."""
    fuses_norms: bool = True
    """An unfused layer norm squares its input in the dtype of `rest`, where it may overflow."""

    @property
    def is_quantised(self) -> bool:
        return self.matrices is not _exact

    def running(self) -> TorchFunctionMode:
        """A reusable context manager, for any thread. It caches the weights that it has rounded."""
        return _Running(self)


FORMS = {
    "fp32": Form("PyTorch and ONNX Runtime on a CPU"),
    "tf32": Form("ONNX Runtime on CUDA", factors=_tf32),
    "fp16-autocast": Form("torch.autocast on CUDA", float16),
    "bf16-autocast": Form("torch.autocast on CUDA", bfloat16),
    "fp16": Form("model.half()", float16, float16),
    "bf16": Form("model.bfloat16()", bfloat16, bfloat16),
    "fp16-products": Form("llama.cpp's f16 projector", factors=_fp16),
    "onnx-fp16": Form("onnxconverter-common", float16, float16, largest_weight=1e4, fuses_attention=False),
    "fp16-norms": Form("ONNX before opset 17, and TensorRT", float16, float16, fuses_norms=False),
    "int8": Form(
        "ONNX Runtime's quantize_dynamic", matrices=_int8, activations=_uint8, layers=("linear", "conv2d")
    ),
    "nf4": Form("bitsandbytes, beside fp16", float16, float16, matrices=_nf4),
    "nf4-double": Form("QLoRA", float16, float16, matrices=partial(_nf4, scales=_dynamic_8_bits)),
    "fp8": Form("vLLM, beside bf16", bfloat16, bfloat16, matrices=_fp8, activations=_fp8_by_token),
}


class _Running(TorchFunctionMode):
    """Intercepts torch functions by name. Torch does not intercept the calls that it makes itself."""

    def __init__(self, form: Form) -> None:
        super().__init__()
        self._form = form
        self._matrices: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        form, kwargs = self._form, kwargs or {}
        match name := function.__name__.strip("_"):
            case "linear" | "conv2d":
                inputs, matrix, *others = args
                inputs = self._factor(inputs)
                inputs = form.activations(inputs) if name in form.layers else inputs
                others = [self._stored(each, form.products, float32) for each in others]
                return function(inputs, self._matrix(matrix, name), *others, **kwargs).to(form.products)
            case "matmul" | "bmm" | "einsum":
                return function(*map(self._factor, args), **kwargs).to(form.products)
            case "scaled_dot_product_attention":
                return self._attention(*args, **kwargs)
            case "multi_head_attention_forward":
                return self._heads(*args, **kwargs), None
            case "layer_norm":
                kwargs = {key: self._stored(each, form.rest, float32) for key, each in kwargs.items()}
                inputs = args[0].to(form.rest).float()
                if not form.fuses_norms:  # an infinite variance leaves the bias alone
                    squares = (inputs - inputs.mean(-1, keepdim=True)).to(form.rest).square()
                    inputs = inputs * squares.isfinite().all(-1, keepdim=True)
                return function(inputs, *args[1:], **kwargs).to(form.rest)
            case "add" | "iadd" | "cat" if form.rest != float32:
                # An fp32 class token or position embedding would promote the residual stream to fp32.
                terms = args[0] if name == "cat" else args
                if any(isinstance(each, Tensor) and each.dtype == form.rest for each in terms):
                    terms = [self._stored(each, form.rest, form.rest) for each in terms]
                    args = (terms, *args[1:]) if name == "cat" else terms
        return function(*args, **kwargs)

    def _stored(self, value: Any, kept_as: torch.dtype, given_as: torch.dtype) -> Any:
        if not isinstance(value, Tensor):
            return value
        # In a form that clips, only weights are still in fp32.
        if (largest := self._form.largest_weight) and value.dtype == float32:
            value = value.clamp(-largest, largest)
        return value.to(kept_as).to(given_as)

    def _factor(self, value: Any) -> Any:
        value = self._stored(value, self._form.products, float32)
        return self._form.factors(value) if isinstance(value, Tensor) else value

    def _matrix(self, matrix: Tensor, layer: str) -> Tensor:
        key = matrix.data_ptr(), matrix.shape, matrix.stride()
        if key not in self._matrices:
            rounded = self._factor(matrix)
            quantised = self._form.matrices(rounded) if layer in self._form.layers else rounded
            self._matrices[key] = quantised, matrix  # the original is held so that its address is not reused
        return self._matrices[key][0]

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        scale: float | None = None,
        **unused_by_towers: Any,
    ) -> Tensor:
        query, key, value = map(self._factor, (query, key, value))
        scores = query * (scale or query.shape[-1] ** -0.5) @ key.mT
        if not self._form.fuses_attention:
            scores = scores.to(self._form.products).float()
        if attn_mask is not None:
            scores += attn_mask if attn_mask.is_floating_point() else attn_mask.log()
        mixed: Tensor = self._factor(scores.softmax(-1)) @ value
        return mixed.to(self._form.products)

    def _heads(self, *args: Any, attn_mask: Tensor | None, **unused_by_towers: Any) -> Tensor:
        """`nn.MultiheadAttention`, which torch shows to a mode as one call, with the token axis first."""
        *inputs, _, heads, matrices, biases, _, _, _, _, output, output_bias = args
        mask = None if attn_mask is None else attn_mask.unflatten(0, (-1, heads))
        with self:
            query, key, value = (
                F.linear(*layer).unflatten(-1, (heads, -1)).permute(1, 2, 0, 3)
                for layer in zip(inputs, matrices.chunk(3), biases.chunk(3), strict=True)
            )
            mixed = F.scaled_dot_product_attention(query, key, value, mask)
            return F.linear(mixed.permute(2, 0, 1, 3).flatten(2), output, output_bias)
