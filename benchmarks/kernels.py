"""A checkpoint in the served forms that torch has kernels for, where the audit only emulates them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers import AutoModel, AutoProcessor

from ovdu.models.devices import without_tf32

KERNELS: dict[str, tuple[torch.dtype, torch.dtype | None]] = {
    "fp32": (torch.float32, None),
    "tf32": (torch.float32, None),
    "fp16-autocast": (torch.float32, torch.float16),
    "bf16-autocast": (torch.float32, torch.bfloat16),
    "fp16": (torch.float16, None),
    "bf16": (torch.bfloat16, None),
}
"""The type of the weights, and that of autocast."""


@torch.no_grad()
def in_transformers(checkpoint: Path, pictures: Sequence[Path], form: str, device: torch.device) -> Tensor:
    """Unit embeddings, by that library's own kernels."""
    dtype, autocast = KERNELS[form]
    model = AutoModel.from_pretrained(checkpoint, dtype=dtype).to(device)
    images = AutoProcessor.from_pretrained(checkpoint)(
        images=list(map(Image.open, pictures)), return_tensors="pt"
    )
    products: AbstractContextManager[Any] = with_tf32() if form == "tf32" else without_tf32(device)
    with products, torch.autocast(device.type, autocast) if autocast else nullcontext():
        output = model.get_image_features(pixel_values=images.pixel_values.to(device, dtype))
    return F.normalize(output.pooler_output.float().cpu(), dim=-1)


@contextmanager
def with_tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
