"""Whether an exported checkpoint holds in the forms that it is served in. It does not import ovdu.

Run `python benchmarks/serving.py EXPORT BASE FOLDER...`, with the `serving` extra, on pictures of both sides
that the edit was not fitted to.
"""

import argparse
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from PIL import Image
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, AutoProcessor

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
GATED_BELOW = 0.8
"""A picture is gated when it keeps less than this share of the cosine that the base keeps in that form."""

_BATCH = 8
_PRODUCTS = {getattr(torch.ops.aten, name) for name in ("mm", "addmm", "bmm", "baddbmm", "convolution")}
_ONNX_PRODUCTS = ("MatMul", "Gemm")


class Outputs(NamedTuple):
    embeddings: Tensor
    tokens: Tensor

    @classmethod
    def join(cls, batches: Iterable[Sequence[Any]]) -> "Outputs":
        return cls(
            *(torch.cat(list(map(torch.as_tensor, part))).float() for part in zip(*batches, strict=True))
        )


class VisionTower(nn.Module):
    def __init__(self, checkpoint: str, dtype: torch.dtype) -> None:
        super().__init__()
        # Eager attention also rounds the scores, which fused kernels keep in fp32.
        model = AutoModel.from_pretrained(checkpoint, dtype=dtype, attn_implementation="eager")
        self.tower, self.projection = model.vision_model, getattr(model, "visual_projection", nn.Identity())

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        found = self.tower(pixels)
        return self.projection(found.pooler_output), found.last_hidden_state


class ProductsInFloat32(TorchDispatchMode):
    """Matrix products as half-precision hardware makes them: summed in fp32, and rounded once.

    A processor without such hardware is many times slower at them. All else runs in the half type itself.
    """

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.overloadpacket not in _PRODUCTS:
            return operator(*args, **kwargs or {})
        widened = [each.float() if isinstance(each, Tensor) else each for each in args]
        return operator(*widened, **kwargs or {}).to(args[0].dtype)


@torch.no_grad()
def in_torch(checkpoint: str, pixels: Tensor, dtype: torch.dtype, *, native: bool = False) -> Outputs:
    tower = VisionTower(checkpoint, dtype)
    with nullcontext() if native else ProductsInFloat32():
        return Outputs.join(map(tower, pixels.to(dtype).split(_BATCH)))


def round_weights(source: Path, target: Path) -> None:
    """int8 weights with a scale for each output channel, and arithmetic in fp32."""
    model = onnx.load(source)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type in _ONNX_PRODUCTS and node.input[1] in stored:
            tensor = stored[node.input[1]]
            is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
            weights = onnx.numpy_helper.to_array(tensor)
            step = np.abs(weights).max(axis=int(is_transposed), keepdims=True) / 127
            step[step == 0] = 1
            tensor.CopyFrom(onnx.numpy_helper.from_array((weights / step).round() * step, tensor.name))
    onnx.save(model, target)


def quantise_dynamically(source: Path, target: Path) -> None:
    """The same weights, times activations that are rounded to 8 bits as they come."""
    quantize_dynamic(source, target, list(_ONNX_PRODUCTS), per_channel=True, weight_type=QuantType.QInt8)


QUANTISERS: dict[str, Callable[[Path, Path], None]] = {
    "int8-weights": round_weights,
    "int8-dynamic": quantise_dynamically,
}
FORMS = (*DTYPES, *QUANTISERS)


def in_onnx(checkpoint: str, pixels: Tensor, forms: Sequence[str]) -> Iterator[tuple[str, Outputs]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as scratch:
        exported, quantised = Path(scratch, "fp32.onnx"), Path(scratch, "int8.onnx")
        with warnings.catch_warnings(action="ignore"):  # of the tracing exporter, which needs no onnxscript
            tower = VisionTower(checkpoint, torch.float32).eval()
            torch.onnx.export(tower, (pixels[:1],), exported, input_names=["pixels"], dynamo=False)
        del tower
        for form in forms:
            QUANTISERS[form](exported, quantised)
            session = onnxruntime.InferenceSession(quantised, options, ["CPUExecutionProvider"])
            # One at a time, since a batch shares one scale for its activations.
            yield form, Outputs.join(session.run(None, {"pixels": each.numpy()}) for each in pixels.split(1))


def serve(checkpoint: str, pixels: Tensor, forms: Sequence[str], *, native: bool) -> dict[str, Outputs]:
    served = {
        form: in_torch(checkpoint, pixels, dtype, native=native)
        for form, dtype in DTYPES.items()
        if form in ("fp32", *forms)
    }
    quantised = [form for form in QUANTISERS if form in forms]
    return served | dict(in_onnx(checkpoint, pixels, quantised) if quantised else ())


def kept(served: Outputs, original: Outputs) -> Outputs:
    """Each picture's cosine to `original`: its embedding's, and the median of its tokens'."""
    embeddings, tokens = (
        torch.cosine_similarity(*pair, dim=-1) for pair in zip(served, original, strict=True)
    )
    return Outputs(embeddings, tokens.median(1).values)


def compare(export: dict[str, Outputs], base: dict[str, Outputs]) -> Iterator[dict[str, Any]]:
    """A row for each form. All cosines are to the base in fp32, over the pictures that fp32 does not gate."""
    was_gated = kept(export["fp32"], base["fp32"]).embeddings < GATED_BELOW
    for form, outputs in export.items():
        ours, theirs = kept(outputs, base["fp32"]), kept(base[form], base["fp32"])
        is_gated = ours.embeddings < GATED_BELOW * theirs.embeddings
        is_finite = outputs.embeddings.isfinite().all(1) & outputs.tokens.isfinite().flatten(1).all(1)
        yield {
            "form": form,
            "gated": int((is_gated & is_finite).sum()),
            "not finite": int((~is_finite).sum()),
            "changed sides, %": 100 * float(((is_gated != was_gated) | ~is_finite).double().mean()),
            "retained cosine": float(ours.embeddings[~was_gated].median()),
            "the base's": float(theirs.embeddings[~was_gated].median()),
            "of tokens": float(ours.tokens[~was_gated].median()),
            "the base's tokens": float(theirs.tokens[~was_gated].median()),
        }


def pictures_in(folders: Iterable[Path], count: int) -> list[Path]:
    """Up to `count` from each folder, spread evenly over its sorted files."""
    chosen = []
    for folder in folders:
        files = sorted(
            path for path in folder.rglob("*") if path.suffix.lower() in Image.registered_extensions()
        )
        if not files:
            raise SystemExit(f"{folder} holds no pictures.")
        chosen += [
            files[place] for place in np.linspace(0, len(files) - 1, min(count, len(files)), dtype=int)
        ]
    return chosen


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", help="a run's model/, or a folder of ovdu export, in transformers' format")
    parser.add_argument("base")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--per-folder", type=int, default=20, help="how many pictures to take from each")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--native", action="store_true", help="use torch's own fp16 and bf16 matrix products")
    parser.add_argument("--json", action="store_true")
    asked = parser.parse_args(arguments)
    logging.getLogger().setLevel(logging.ERROR)  # the quantiser's advice

    images = [Image.open(path).convert("RGB") for path in pictures_in(asked.folders, asked.per_folder)]
    pixels = (
        AutoProcessor.from_pretrained(asked.export).image_processor(images, return_tensors="pt").pixel_values
    )
    export, base = (
        serve(each, pixels, asked.forms, native=asked.native) for each in (asked.export, asked.base)
    )
    rows = list(compare(export, base))
    if asked.json:
        print(json.dumps(rows, indent=1))
        return
    print(f"{len(images)} pictures\n\n| {' | '.join(rows[0])} |\n|---|{'--:|' * (len(rows[0]) - 1)}")
    for row in rows:
        cells = (f"{value:.4g}" if isinstance(value, float) else str(value) for value in row.values())
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
