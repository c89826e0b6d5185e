"""The adapter for generative VLMs, whose export rewrites only the shards that hold the vision tower."""

import copy
import json
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from PIL import Image
from safetensors import safe_open
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.files import staged
from ovdu.models.families import GENERATIVE_FAMILIES, STEMS
from ovdu.models.generative.language_model import LanguageModel
from ovdu.models.generative.readout import LanguageReadout
from ovdu.models.hub import save_processor
from ovdu.models.library import Library, Order, describe, unsupported
from ovdu.models.parts import Weights
from ovdu.models.tokens import Tokens
from ovdu.progress import track

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_BLOCKS = "encoder.layers."
_LAST = "post_layernorm.weight"
_FP32_UP_TO = 1e9
"""A model with no more parameters than this runs in fp32, which most CPUs compute far faster than bf16."""


@dataclass(frozen=True)
class Shards:
    """A checkpoint's safetensors files.

    Tensors of the tower are named relative to it here, since its prefix differs between a family's releases.
    """

    folder: Path
    stamps: dict[str, tuple[int, int] | None]
    """Each file's size and time, by its name."""

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        names = [_SINGLE]
        if not (folder / _SINGLE).is_file() and (folder / _INDEX).is_file():
            names = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        return cls(folder, {Path(name).name: _stamp(folder / Path(name).name) for name in names})

    def are_unchanged(self) -> bool:
        """Whether they exist, and still hold what was loaded."""
        return all(stamp and stamp == _stamp(self.folder / name) for name, stamp in self.stamps.items())

    def float32_vectors(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The tower's norms and biases that are stored in fp32. transformers rounds them as it loads them."""
        found, files = {}, self._weight_map()
        for name in names if files else ():
            key = _tower_prefix(files) + name
            with safe_open(self.folder / files[key], "pt") as file:
                stored = file.get_slice(key)
                if stored.get_dtype() == "F32" and len(stored.get_shape()) == 1:
                    found[name] = file.get_tensor(key)
        return found

    def write(self, folder: Path, tower: Weights, dtype: torch.dtype | None) -> None:
        """Copy the shards with a new `tower`, which may have other blocks. `dtype` casts all else."""
        old = self._weight_map()
        prefix = _tower_prefix(old)
        new = {prefix + name: tensor for name, tensor in tower.items()}
        files = {key: name for key, name in old.items() if not key.startswith(prefix + _BLOCKS)}
        files |= {key: old.get(key, old[prefix + _LAST]) for key in new}
        with_tower = {name for key, name in old.items() if key.startswith(prefix)}
        for name in track(sorted(set(files.values())), "Copying the weights"):
            if dtype or name in with_tower:
                tensors = {
                    key: stored.to(dtype) if dtype and stored.is_floating_point() else stored
                    for key, stored in safetensors.torch.load_file(self.folder / name).items()
                    if key in files
                } | {key: tensor.cpu().clone() for key, tensor in new.items() if files[key] == name}
                with staged(folder / name, durable=False) as path:
                    safetensors.torch.save_file(tensors, path, {"format": "pt"})
            elif folder != self.folder:
                shutil.copyfile(self.folder / name, folder / name)
        if _SINGLE not in self.stamps:
            size = sum((folder / name).stat().st_size for name in set(files.values()))
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (folder / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))

    def _weight_map(self) -> dict[str, str]:
        """The file of each tensor, by its key."""
        files: dict[str, str] = {}
        for name in filter(self.stamps.get, self.stamps):
            with safe_open(self.folder / name, "pt") as file:
                files |= dict.fromkeys(file.keys(), name)
        return files


def _tower_prefix(keys: Iterable[str]) -> str:
    for key in keys:
        if "vision" in key and key.endswith(_LAST):
            return key.removesuffix(_LAST)
    raise OvduError(f"The checkpoint has no tensor of the tower whose name ends in {_LAST}.")


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def require_editable(config: Any) -> None:
    """This needs only the configuration, so an unsupported model costs no large download."""
    if (tower := config.vision_config.model_type) not in STEMS:
        raise unsupported(config.model_type, f"its vision tower is a {tower}")
    if not isinstance(getattr(config, "vision_feature_layer", 0), int):
        raise unsupported(config.model_type, "its language model reads several blocks of the tower")


def _misfit(fault: str) -> OvduError:
    return OvduError(
        f"The model's processor {fault}, so transformers cannot run it. Mend processor_config.json, or copy "
        "the processor's files from the latest revision of the model that it was made from."
    )


class GenerativeLibrary(Library):
    """The tower and the connector run in fp32. A large language model keeps its checkpoint's precision."""

    readout: LanguageReadout

    def __init__(self, native: Any, processor: Any, source: Path | None = None) -> None:
        require_editable(native.config)
        self.native, self._source = native, source
        self._shards = shards = Shards.in_folder(source) if source else None
        self._family = family = GENERATIVE_FAMILIES[native.config.model_type]
        self.dtype = native.get_input_embeddings().weight.dtype
        self.tower = describe(family.tower, native, native.config.model_type)
        self.vision = native.get_submodule(family.vision).float().encoder
        native.get_submodule(family.connector).float()
        vectors = shards.float32_vectors(map(self._relative_name, self.tower.names())) if shards else {}
        for name, tensor in vectors.items():
            native.get_parameter(f"{family.vision}.{name}").data.copy_(tensor)
        if native.num_parameters() <= _FP32_UP_TO:
            native.float()
        if not family.is_prefix_lm:
            # Trainers often save it with the tokenizer alone, where the processor does not look.
            processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
        self._use(processor)
        self._require_fitting_processor()

    def _relative_name(self, name: str) -> str:
        return name.removeprefix(f"{self._family.vision}.")

    def _use(self, processor: Any) -> None:
        self._processor = processor
        self.preprocessing = repr(processor.image_processor)
        self.readout = LanguageReadout(
            LanguageModel(self.native, processor, is_prefix_lm=self._family.is_prefix_lm),
            self.native.get_submodule(self._family.connector),
            self._family.tap(self.native.config),
        )

    @torch.no_grad()
    def _require_fitting_processor(self) -> None:
        """Otherwise these faults would show only in serving, since ovdu passes `inputs_embeds`."""
        processor, prompter, config = self._processor, self.readout.prompter, self.native.config
        if not (prompter.has_chat_template or self._family.is_prefix_lm):
            raise OvduError(
                "Neither the model's processor nor its tokenizer has a chat template, so it cannot be asked "
                "anything. Use its instruction-tuned checkpoint, or copy that one's chat_template.jinja."
            )
        if not prompter.most_pictures:
            raise OvduError(
                "The model's chat template cannot place a picture. Copy chat_template.jinja or "
                "chat_template.json from the model that it was made from."
            )
        weights = {name: self.native.get_parameter(name) for name in self.tower.names()}
        shape = 1, self.tower.tokens_per_tile(weights), self.tower.width(weights)
        tile = Tokens.of(torch.zeros(shape, device=self.native.device))
        given = self.readout.features(self.tower, weights, tile).shape[1]
        side = config.vision_config.image_size
        height, width = self.preprocess(Image.new("RGB", (200, 10))).values.shape[-2:]
        if (height, width) != (side, side):
            raise _misfit(f"makes pictures of {width}×{height} pixels, and its tower reads {side}×{side}")
        if getattr(processor, "patch_size", 0) is None:
            raise _misfit(f"lacks patch_size, which is {config.vision_config.patch_size} in its tower")
        if (room := prompter.picture_tokens(prompter.asking("Why?"))) != given:
            raise _misfit(f"leaves room for {room} picture tokens, and its tower gives {given}")

    def without_tiles(self) -> Self:
        if not self.readout.prompter.is_tiled:
            return self
        library, processor = copy.copy(self), copy.deepcopy(self._processor)
        processor.image_processor.do_image_splitting = False
        library._use(processor)
        return library

    def with_blocks(self, order: Order) -> Self:
        """Blocks may be added or removed only before the one that the connector reads."""
        library = copy.copy(self)
        library.native = native = self._rearranged(order)
        native.config.vision_config.num_hidden_layers = len(order)
        if getattr(native.config, "vision_feature_layer", -1) >= 0:  # counted from the first block
            native.config.vision_feature_layer += len(order) - self.tower.block_count
        library.tower = describe(self._family.tower, native, native.config.model_type)
        library.vision = native.get_submodule(self._family.vision).encoder
        library._use(self._processor)
        return library

    def preprocess(self, image: Image.Image) -> Tokens:
        # Gemma 3's processor overrules its saved settings in the same way.
        whole = {"do_pan_and_scan": False} if hasattr(self._processor.image_processor, "pan_and_scan") else {}
        pixels = self._processor.image_processor(image, return_tensors="pt", **whole).pixel_values
        tiles = pixels.flatten(0, -4)
        return Tokens(tiles, (len(tiles),))

    def save(self, folder: Path, vision_weights: Weights, dtype: torch.dtype, exact: Collection[str]) -> None:
        tower = {
            self._relative_name(name): tensor if name in exact else tensor.to(dtype)
            for name, tensor in vision_weights.items()
        }
        if self._shards and self._shards.are_unchanged():
            self._shards.write(folder, tower, None if dtype == self.dtype else dtype)
        else:
            state = self.native.state_dict()
            narrowed = {tensor.data_ptr(): tensor.to(dtype) for tensor in state.values()}  # keeps weight ties
            state = {name: narrowed[tensor.data_ptr()] for name, tensor in state.items()}
            self.native.save_pretrained(folder, state_dict=state)
            Shards.in_folder(folder).write(folder, tower, None)
        config = copy.deepcopy(self.native.config)
        for part in (config, config.text_config, config.vision_config):
            part.dtype = dtype
        config.architectures = [type(self.native).__name__]
        config.save_pretrained(folder)
        self.native.generation_config.to_json_file(folder / "generation_config.json")
        save_processor(self._processor, self._source, folder)
