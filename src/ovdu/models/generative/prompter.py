"""Tokenising questions about pictures, and their answers, with a generative VLM's chat template."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, Self

from jinja2 import TemplateError
from PIL import Image
from torch import Tensor

from ovdu.cache import content_key
from ovdu.errors import OvduError

Size = tuple[int, int]
"""A picture's width and height, which decide how it is tiled."""
Grid = tuple[int, int]
"""The rows and columns of a picture's tiles, which an overview follows."""
ONE_VIEW: Grid = (0, 0)

_TINY_TILE = 8


def is_same_answer(first: str, second: str) -> bool:
    """Spaces and letter case are ignored, since some tokenizers do not keep them."""
    return "".join(first.casefold().split()) == "".join(second.casefold().split())


def shared_length(*rows: Sequence[int]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))


@dataclass(frozen=True)
class Exchange:
    """The token ids of a prompt about pictures, and perhaps of an answer."""

    prompt: tuple[int, ...]
    token_types: tuple[int, ...] | None
    """The prompt's `token_type_ids`, with which some families mark tokens for bidirectional attention."""
    answer: tuple[int, ...] = ()

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.answer

    def answered(self, answer: Sequence[int]) -> Self:
        return replace(self, answer=tuple(answer))


class Prompter:
    def __init__(self, native: Any, processor: Any) -> None:
        self._config, self._generation, self._processor = native.config, native.generation_config, processor
        self.picture_token: int = native.config.image_token_id
        # What a chat template writes for a picture. For Gemma 3, older transformers' `image_token` is not it.
        self._placeholder: str = getattr(processor, "boi_token", processor.image_token)
        self.asking_about = lru_cache(maxsize=1024)(self._asking_about)
        self._grid = lru_cache(maxsize=1024)(self._grid_of)

    @cached_property
    def key(self) -> str:
        """The cache key of everything that decides an answer, other than the weights."""
        text, processor = self._config.text_config.to_dict(), self._processor
        settings = {key: value for key, value in text.items() if key not in ("dtype", "_name_or_path")}
        tokenizer = processor.tokenizer.backend_tokenizer.to_str(), processor.tokenizer.special_tokens_map
        reading = processor.to_json_string(), processor.chat_template, tokenizer, sorted(self.stops)
        return content_key(repr((settings, reading)))

    @property
    def has_chat_template(self) -> bool:
        return bool(self._processor.chat_template)

    @property
    def can_tile(self) -> bool:
        return hasattr(self._processor.image_processor, "do_image_splitting")

    @property
    def is_tiled(self) -> bool:
        return bool(getattr(self._processor.image_processor, "do_image_splitting", False))

    @property
    def widest_grid(self) -> int:
        """The most tiles along a side, even if tiling is turned off. It is 0 for a model that cannot tile."""
        images = self._processor.image_processor
        if not self.can_tile:
            return 0
        return math.ceil(float(images.size["longest_edge"] / images.max_image_size["longest_edge"]))

    @cached_property
    def most_pictures(self) -> int:
        """How many of two pictures the chat template places in a turn. Some templates always place one."""
        try:
            return self._conversation("Why?", pictures=2).count(self._placeholder)
        except (TypeError, TemplateError):  # a template for text alone, which takes no list of parts
            return 0

    def picture_tokens(self, exchange: Exchange) -> int:
        return exchange.prompt.count(self.picture_token)

    def require_sayable(self, text: str) -> None:
        if not is_same_answer(spoken := self.decode(self.answer_tokens(text)), text):
            raise OvduError(f"The model's tokenizer turns {text!r} into {spoken!r}. Give --say other words.")

    def asking(self, question: str, size: Size | None = None) -> Exchange:
        """The prompt for a question about one picture. Without its `size`, the picture is not tiled."""
        return self.asking_about(question, self._grid(size) if size and self.is_tiled else ONE_VIEW)

    def _grid_of(self, size: Size) -> Grid:
        cut = self._processor.image_processor(Image.new("RGB", size), return_row_col_info=True)
        return cut["rows"][0][0], cut["cols"][0][0]

    def _asking_about(self, question: str, *grids: Grid, picture_last: bool = False) -> Exchange:
        tokenizer = self._processor.tokenizer
        if marks := [mark for mark in self._picture_marks if mark in question]:
            raise OvduError(f"The question holds {marks[0]}, which stands for a picture. Leave it out.")
        text = self._conversation(question, pictures=len(grids), picture_last=picture_last)
        # The prompt depends only on the number of tiles, so tiny ones are enough.
        sizes = [(_TINY_TILE * max(1, columns), _TINY_TILE * max(1, rows)) for rows, columns in grids]
        tiny = {
            "do_resize": False,
            "do_image_splitting": True,
            "max_image_size": {"longest_edge": _TINY_TILE},
        }
        inputs = self._processor(
            images=[[Image.new("RGB", size) for size in sizes]],
            text=[text],
            add_special_tokens=not (tokenizer.bos_token and text.startswith(tokenizer.bos_token)),
            return_tensors="pt",
            **(tiny if self.can_tile else {}),
        )
        if (length := inputs.input_ids.shape[1]) > (most := self._config.text_config.max_position_embeddings):
            raise OvduError(
                f"The question and the picture take {length} tokens, and the model reads {most}. Shorten it."
            )
        types = inputs.get("token_type_ids")
        return Exchange(
            tuple(inputs.input_ids[0].tolist()), None if types is None else tuple(types[0].tolist())
        )

    def answer_tokens(self, answer: str) -> list[int]:
        """The tokens of `answer` as they follow a prompt, whose last characters can change them."""
        prompt, opening, _ = self._turn
        before, after = map(self._encode, (prompt, prompt + opening + answer if answer else prompt))
        return after[shared_length(before, after) :]

    def decode(self, tokens: Tensor | list[int]) -> str:
        return str(self._processor.tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    @cached_property
    def stops(self) -> set[int]:
        given = self._generation.eos_token_id
        return {given} if isinstance(given, int) else set(given or [self._processor.tokenizer.eos_token_id])

    @cached_property
    def stop(self) -> int:
        """The token with which the model ends its turn."""
        return next((token for token in self._encode(self._turn[2]) if token in self.stops), min(self.stops))

    def _conversation(
        self, question: str, answer: str | None = None, *, pictures: int = 1, picture_last: bool = False
    ) -> str:
        if not self.has_chat_template:  # PaliGemma, whose processor ends the prompt itself
            return f"{self._placeholder * pictures}{question}{answer or ''}"
        content = [*[{"type": "image"}] * pictures, {"type": "text", "text": question}]
        turns = [{"role": "user", "content": content[::-1] if picture_last else content}]
        if answer is not None:
            turns.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
        return str(self._processor.apply_chat_template(turns, add_generation_prompt=answer is None))

    @cached_property
    def _turn(self) -> tuple[str, str, str]:
        """A prompt, and what the chat template puts before and after its answer."""
        prompt, whole = self._conversation("Why?\n"), self._conversation("Why?\n", "Because.")
        opening, _, closing = whole.removeprefix(prompt).partition("Because.")
        return prompt, opening, closing

    @cached_property
    def _picture_marks(self) -> tuple[str, str]:
        return self._placeholder, self._processor.tokenizer.convert_ids_to_tokens(self.picture_token)

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = self._processor.tokenizer.encode(text, add_special_tokens=False)
        return tokens
