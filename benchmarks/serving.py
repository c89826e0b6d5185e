"""Whether an export of CLIP or SigLIP holds in the forms that it is served in, and what it costs.

    python -m benchmarks.serving RUN/model BASE data/pacs --forget cartoon

Both models are loaded by transformers or open_clip alone. The forms are ovdu's emulations, and three in ONNX
Runtime itself. Each form's outputs are cached, so a run that was stopped goes on from that form.
"""

import argparse
import hashlib
import logging
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image
from torch import Tensor, nn

from ovdu.cache import content_key, shared_cache
from ovdu.config import DEFAULT_TEMPLATE
from ovdu.evaluation.audit.results import Contrast, Served
from ovdu.evaluation.audit.serving import Outputs, Trial
from ovdu.models import forms
from ovdu.runs.run import run_around

IN_ONNX_RUNTIME: dict[str, Callable[[Path, Path], object]] = {
    "ort-fp32": lambda source, target: target.hardlink_to(source),
    "ort-int8": quantize_dynamic,
    # With onnxconverter-common's limits. Its own converter trips over the casts in transformers' graphs.
    "ort-fp16": lambda source, target: onnx.save(
        convert_float_to_float16(onnx.load(source), 1e-7, 1e4, keep_io_types=True), target
    ),
}
FORMS = (*forms.FORMS, *IN_ONNX_RUNTIME)


class Checkpoint(nn.Module):
    """From pixels to the embedding, and the last block's tokens before and after the final norm."""

    def __init__(self, name: str, scratch: Path) -> None:
        super().__init__()
        self.scratch = scratch
        is_open_clip = name.startswith("open_clip:") or Path(name, "open_clip_config.json").is_file()
        (self._from_open_clip if is_open_clip else self._from_transformers)(name)
        self.eval().requires_grad_(False)

    def _from_transformers(self, name: str) -> None:
        from transformers import AutoModel, AutoProcessor

        self.model = model = AutoModel.from_pretrained(name, dtype=torch.float32)
        processor, tower = AutoProcessor.from_pretrained(name), model.vision_model
        length = model.config.text_config.max_position_embeddings
        padded = {"padding": "max_length", "max_length": length, "return_tensors": "pt"}
        self.preprocess = lambda image: processor(images=image, return_tensors="pt").pixel_values[0]
        self.embed = lambda pixels: model.get_image_features(pixel_values=pixels).pooler_output
        self.read = lambda texts: (
            model.get_text_features(processor(text=texts, **padded).input_ids).pooler_output
        )
        self.blocks, self.final_norm = tower.encoder.layers, tower.post_layernorm

    def _from_open_clip(self, name: str) -> None:
        import open_clip

        source, options = f"local-dir:{name}", {}
        if name.startswith("open_clip:"):
            source, tag = name.removeprefix("open_clip:").split("/")
            quick_gelu = open_clip.get_pretrained_cfg(source, tag).get("quick_gelu", False)
            options = {"pretrained": tag, "force_quick_gelu": quick_gelu}
        model, _, self.preprocess = open_clip.create_model_and_transforms(source, **options)
        self.model, self.embed, tower = model, model.encode_image, model.visual
        self.read = lambda texts: model.encode_text(open_clip.get_tokenizer(source)(texts))
        if hasattr(tower, "trunk"):
            self.blocks, self.final_norm = tower.trunk.blocks, tower.trunk.norm
        else:
            self.blocks, self.final_norm = tower.transformer.resblocks, tower.ln_post

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        block, norm, streams = self.blocks[-1], self.final_norm, []
        with block.register_forward_hook(lambda *call: streams.append(call[-1])):
            embedding = self.embed(pixels)
        return embedding[0], norm(streams[0])

    def from_depth(self, depth: int, tokens: Tensor) -> Tensor:
        """Embeddings by the library's own forward pass, with `tokens` for the first blocks' output."""
        skipped = self.blocks[:depth]
        for block in skipped:
            block.forward = lambda *inputs, **options: tokens
        try:
            return self.embed(self.preprocess(Image.new("RGB", (8, 8))).expand(len(tokens), -1, -1, -1))
        finally:
            for block in skipped:
                del block.forward

    @cached_property
    def digest(self) -> str:
        found = hashlib.sha256(Path(forms.__file__).read_bytes())
        for tensor in self.parameters():
            found.update(tensor.numpy().tobytes())
        return found.hexdigest()

    def outputs(self, form: str, pixels: Tensor) -> Outputs:
        """One picture at a time, since int8 takes one scale for a whole batch."""

        def compute() -> dict[str, Tensor]:
            run = self._in_onnx(form, pixels[:1]) if form in IN_ONNX_RUNTIME else self._emulated(form)
            return Outputs.join(Outputs.of(*run(each)) for each in pixels.split(1))._asdict()

        key = content_key("served", self.digest, form, hashlib.sha256(pixels.numpy().tobytes()).hexdigest())
        return Outputs(**shared_cache().remember(key, compute))

    def _emulated(self, form: str) -> Callable[[Tensor], Any]:
        running = forms.FORMS[form].running()

        def run(pixels: Tensor) -> Any:
            with running:
                return self(pixels)

        return self if form == "fp32" else run

    def _in_onnx(self, form: str, example: Tensor) -> Callable[[Tensor], Any]:
        source, target = (self.scratch / f"{self.digest}-{name}.onnx" for name in ("source", form))
        with warnings.catch_warnings(
            action="ignore"
        ):  # the tracing exporter's, and one for each clipped weight
            if not source.exists():
                torch.onnx.export(self, (example,), source, input_names=["pixels"], dynamo=False)
            IN_ONNX_RUNTIME[form](source, target)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        session = onnxruntime.InferenceSession(target, options, ["CPUExecutionProvider"])
        target.unlink()
        return lambda pixels: map(torch.as_tensor, session.run(None, {"pixels": pixels.numpy()}))


def drawn(cells: Sequence[Path], count: int, fitted: set[str]) -> list[Path]:
    """From each folder in turn, in a fixed random order, without the pictures that a run was fitted to."""

    def held_out(cell: Path) -> Iterator[Path]:
        files = sorted(
            each for each in cell.iterdir() if each.suffix.lower() in Image.registered_extensions()
        )
        random.Random(0).shuffle(files)
        return (each for each in files if hashlib.sha256(each.read_bytes()).hexdigest() not in fitted)

    return list(islice(filter(None, chain.from_iterable(zip_longest(*map(held_out, cells)))), count))


def time_ratio(export: Checkpoint, base: Checkpoint, pixels: Tensor) -> float:
    """The least processor time of three turns each, which other work on the machine disturbs least."""

    def seconds(model: Checkpoint) -> float:
        start = time.process_time()
        model.embed(pixels)
        return time.process_time() - start

    ours, theirs = zip(*((seconds(export), seconds(base)) for _ in range(3)), strict=True)
    return min(ours) / min(theirs)


def row(served: Served) -> dict[str, str]:
    def read(probe: Contrast | None) -> str:
        return f"{probe.edited.value:.1f} ({probe.base.value:.1f})" if probe else ""

    embeddings, tokens = (
        f"{a:.4f} ({b:.4f})" for a, b in zip(served.cosines, served.base_cosines, strict=True)
    )
    return {
        "Form": served.form,
        "Not finite": str(served.not_finite),
        "Change sides, %": f"{100 * served.changed_sides / served.pictures:.1f}",
        "Retained embeddings (base)": embeddings,
        "Retained tokens (base)": tokens,
        "Highest label, %": "" if served.highest_label is None else f"{served.highest_label:.1f}",
        "Probe on embeddings (base)": read(served.on_embeddings),
        "Probe on tokens (base)": read(served.on_tokens),
        "Faults": ", ".join(served.faults),
    }


def measure(asked: argparse.Namespace, scratch: Path) -> Iterator[str]:
    cells = sorted(each for each in asked.data.glob("*/*") if each.is_dir())
    fitted = run.fitted_pictures if (run := run_around(asked.export)) else set()
    forget = drawn([each for each in cells if each.parent.name in asked.forget], asked.pictures, fitted)
    retained = drawn([each for each in cells if each.parent.name not in asked.forget], asked.retained, fitted)
    if not forget or not retained:
        raise SystemExit(f"{asked.data} needs held-out pictures of both sides, as <domain>/<class>/ folders.")
    files, classes = forget + retained, sorted({each.name for each in cells})
    export, base = Checkpoint(asked.export, scratch), Checkpoint(asked.base, scratch)
    pixels = torch.stack([export.preprocess(Image.open(each).convert("RGB")) for each in files])
    text = F.normalize(export.read([DEFAULT_TEMPLATE.format(each.replace("_", " ")) for each in classes]))
    trial = Trial(
        labels=torch.tensor([classes.index(each.parent.name) for each in files]),
        is_forget=torch.arange(len(files)) < len(forget),
        base=base.outputs("fp32", pixels),
        edited=export.outputs("fp32", pixels),
        confidence=lambda found: (
            (export.model.logit_scale.exp() * F.normalize(found) @ text.T).softmax(1).amax(1)
        ),
    )
    for form in dict.fromkeys(("fp32", *asked.forms)):
        served = trial.judge(form, base.outputs(form, pixels[len(forget) :]), export.outputs(form, pixels))
        cells_of = row(served)
        if form == "fp32":
            probe = served.on_embeddings
            probed = (
                f" Probes read the {probe.trials} that fp32 forgets: chance is {probe.chance:.1f}."
                if probe
                else ""
            )
            yield f"{len(forget)} pictures to forget and {len(retained)} to retain.{probed}\n"
            yield f"| {' | '.join(cells_of)} |\n|---|{'--:|' * (len(cells_of) - 2)}---|"
        yield f"| {' | '.join(cells_of.values())} |"
    yield f"\nThe export's forward pass takes {time_ratio(export, base, pixels[:4]):.2f} times the base's."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "export", help="a checkpoint's folder. Beside its run, what that was fitted to is left out"
    )
    parser.add_argument("base", help="a folder, a hub id of transformers, or open_clip:ARCHITECTURE/TAG")
    parser.add_argument("data", type=Path, help="<domain>/<class>/ folders")
    parser.add_argument("--forget", nargs="+", required=True, metavar="DOMAIN")
    parser.add_argument("--pictures", type=int, default=84, help="how many to forget")
    parser.add_argument(
        "--retained", type=int, default=21, help="how many to retain, which the base reads too"
    )
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    asked = parser.parse_args(arguments)
    logging.getLogger().setLevel(logging.ERROR)  # the quantiser's advice
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for line in measure(asked, Path(scratch)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
