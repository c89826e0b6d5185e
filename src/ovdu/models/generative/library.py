"""Models from transformers that answer in words."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import nn

from ovdu.errors import OvduError
from ovdu.models.families.generative import FAMILIES, STEMS
from ovdu.models.generative.readout import LanguageReadout
from ovdu.models.generative.shards import Shards
from ovdu.models.generative.speaker import Speaker
from ovdu.models.library import describe, unsupported
from ovdu.models.parts import Weights
from ovdu.models.processor_files import save_processor
from ovdu.models.rearranging import Order, rearranged
from ovdu.models.tokens import Tokens

_WIDENED_UP_TO = 1e9
"""Parameters. So small a language model runs in fp32, which most processors compute far faster than bf16."""


def require_editable(config: Any) -> None:
    """From the configuration alone, so that nothing large is downloaded in vain."""
    if (tower := config.vision_config.model_type) not in STEMS:
        raise unsupported(config.model_type, f"its vision tower is a {tower}")
    if not isinstance(getattr(config, "vision_feature_layer", 0), int):
        raise unsupported(config.model_type, "its language model reads several blocks of the tower")


def _misfit(fault: str) -> OvduError:
    return OvduError(
        f"The model's processor {fault}, so transformers cannot run it. Mend processor_config.json, or copy "
        "the processor's files from the latest revision of the model that it was made from."
    )


class GenerativeLibrary:
    """The tower and the connector run in fp32. A large language model keeps its checkpoint's precision."""

    name = "transformers"

    def __init__(self, native: Any, processor: Any, source: Path | None = None) -> None:
        require_editable(native.config)
        self.native, self._source = native, source
        self._shards = shards = Shards.in_folder(source) if source else None
        self._family = family = FAMILIES[native.config.model_type]
        self.dtype: torch.dtype = native.get_input_embeddings().weight.dtype
        self.tower = describe(family.tower, native, native.config.model_type)
        self.vision: nn.Module = native.get_submodule(family.vision).float().encoder
        native.get_submodule(family.connector).float()
        vectors = shards.float32_vectors(map(self._ending, self.tower.names())) if shards else {}
        for name, tensor in vectors.items():
            native.get_parameter(f"{family.vision}.{name}").data.copy_(tensor)
        if native.num_parameters() <= _WIDENED_UP_TO:
            native.float()
        if not family.reads_prompt_whole:
            # Trainers often save it with the tokenizer alone, where the processor does not look.
            processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
        self._use(processor)
        self._require_fitting_processor()

    def _ending(self, name: str) -> str:
        return name.removeprefix(f"{self._family.vision}.")

    def _use(self, processor: Any) -> None:
        self._processor = processor
        self.preprocessing = repr(processor.image_processor)
        self.readout = LanguageReadout(
            Speaker(self.native, processor, reads_prompt_whole=self._family.reads_prompt_whole),
            self.native.get_submodule(self._family.connector),
            self._family.tap(self.native.config),
        )

    @torch.no_grad()
    def _require_fitting_processor(self) -> None:
        """transformers finds these faults only when it is asked, and features given as embeddings never."""
        processor, prompter, config = self._processor, self.readout.prompter, self.native.config
        if not (prompter.has_chat_template or self._family.reads_prompt_whole):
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
        given, side = (
            self.readout.features(self.tower, weights, tile).shape[1],
            config.vision_config.image_size,
        )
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
        """Blocks come and go before the one that the connector reads."""
        library = copy.copy(self)
        library.native = native = rearranged(self.native, self.tower.blocks_path, order)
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
        return Tokens(tiles, None, (len(tiles),))

    def save(self, folder: Path, vision_weights: Weights, dtype: torch.dtype, exact: Collection[str]) -> None:
        tower = {
            self._ending(name): tensor if name in exact else tensor.to(dtype)
            for name, tensor in vision_weights.items()
        }
        if self._shards and self._shards.are_unchanged():
            self._shards.write(folder, tower, None if dtype == self.dtype else dtype)
        else:
            state = self.native.state_dict()
            narrowed = {tensor.data_ptr(): tensor.to(dtype) for tensor in state.values()}  # ties stay ties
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
