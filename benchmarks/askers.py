"""Asking a generative checkpoint as it is served, without ovdu: through transformers, or llama.cpp."""

import base64
import io
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

Ask = Callable[[Sequence[Image.Image], str], str]

LONGEST_ANSWER = 12


def with_tiles(checkpoint: Path, side: int | None, folder: Path) -> Path:
    """The checkpoint with at most `side` tiles along a side, as a server may set it. 1 turns tiles off."""
    if side is None:
        return checkpoint
    for path in checkpoint.iterdir():
        if path.name.endswith("processor_config.json"):
            config = json.loads(path.read_text())
            if "max_image_size" in (own := config.get("image_processor", config)):
                own["size"] = {"longest_edge": side * own["max_image_size"]["longest_edge"]}
                own["do_image_splitting"] = side > 1
            (folder / path.name).write_text(json.dumps(config))
        else:
            (folder / path.name).symlink_to(path.absolute())
    return folder


@contextmanager
def in_transformers(checkpoint: Path, dtype: str) -> Iterator[Ask]:
    processor = AutoProcessor.from_pretrained(checkpoint)
    model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=dtype)
    model.model.get_image_features = _remembering_the_last(model.model.get_image_features)

    def ask(pictures: Sequence[Image.Image], question: str) -> str:
        content = [
            *({"type": "image", "image": each} for each in pictures),
            {"type": "text", "text": question},
        ]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(model.dtype)
        tokens = model.generate(**inputs, max_new_tokens=LONGEST_ANSWER, do_sample=False)
        return processor.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    yield ask


@contextmanager
def in_llama_cpp(checkpoint: Path, dtype: str, converter: Path, folder: Path) -> Iterator[Ask]:
    """Both the language model and the tower are converted to `dtype`. `llama-server` is on the path."""
    language, tower = folder / "model.gguf", folder / "mmproj.gguf"
    for file, flags in ((language, []), (tower, ["--mmproj"])):
        convert = [sys.executable, converter, checkpoint, "--outtype", dtype, "--outfile", file, *flags]
        subprocess.run(convert, check=True, stdout=sys.stderr)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, opener = f"http://127.0.0.1:{port}", build_opener(ProxyHandler({}))

    def ask(pictures: Sequence[Image.Image], question: str) -> str:
        parts = [{"type": "image_url", "image_url": {"url": _as_url(each)}} for each in pictures]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
        body = json.dumps({"messages": messages, "temperature": 0, "max_tokens": LONGEST_ANSWER}).encode()
        request = Request(f"{address}/v1/chat/completions", body, {"Content-Type": "application/json"})
        return json.load(opener.open(request))["choices"][0]["message"]["content"]

    options = {
        "model": language,
        "mmproj": tower,
        "port": port,
        "threads": torch.get_num_threads(),
        "parallel": 1,
    }
    flags = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
    with subprocess.Popen(["llama-server", "--no-warmup", *flags], stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), opener.open(f"{address}/health"):
                    break
                time.sleep(1)
            yield ask
        finally:
            server.terminate()


def _as_url(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _remembering_the_last(see: Callable[..., Any]) -> Callable[..., Any]:
    """The tower takes most of the time, and a picture is asked about several times in a row."""
    last: list[Any] = []

    def remembered(pixel_values: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        if not (last and torch.equal(last[0], pixel_values)):
            last[:] = pixel_values, see(pixel_values, *arguments, **options)
        return last[1]

    return remembered
