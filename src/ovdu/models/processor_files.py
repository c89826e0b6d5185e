"""A transformers processor and the files that it came from, which an export passes on unchanged."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoProcessor

from ovdu.errors import OvduError, detail, refused_path

_FILES = (
    *("*processor_config.json", "chat_template.*", "tokenizer*", "*.model"),
    *("vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
)


def load_processor(name: str, revision: str | None = None) -> Any:
    remedy = "Copy the tokenizer's and the image processor's files from the model that it was made from."
    try:
        processor = AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, TypeError, ValueError) as error:
        if not Path(name).is_dir() or refused_path(error):
            raise
        raise OvduError(
            f"{name} lacks its tokenizer or its image processor, or cannot load one ({detail(error)}). "
            f"{remedy}"
        ) from error
    # Without its files, transformers makes up a tokenizer that turns every prompt into the same tokens.
    tokenizer = getattr(processor, "tokenizer", None)
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise OvduError(f"'{name}' lacks its tokenizer or its image processor. {remedy}")
    return processor


def _files_in(folder: Path) -> dict[str, Path]:
    return {path.name: path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()}


def save_processor(processor: Any, source: Path | None, folder: Path) -> None:
    """Copied where it can be: what one release of transformers writes, an earlier one may not read."""
    if not (files := _files_in(source) if source else {}):
        processor.save_pretrained(folder)
    for name, path in files.items():
        shutil.copyfile(path, folder / name)
    if isinstance(template := processor.chat_template, str) and not any(folder.glob("chat_template.*")):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")  # it was the tokenizer's
    if getattr(processor.image_processor, "do_image_splitting", True):
        return
    for path in folder.glob("*processor_config.json"):
        config = json.loads(path.read_bytes())
        own = config if path.name == "preprocessor_config.json" else config.get("image_processor", {})
        own["do_image_splitting"] = False
        path.write_text(json.dumps(config, indent=2))
