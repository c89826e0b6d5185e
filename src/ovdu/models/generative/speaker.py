"""A language model that is shown pictures as features: how likely it finds an answer, and what it says."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, Self

import torch
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from ovdu.cache import content_key
from ovdu.errors import OvduError

Size = tuple[int, int]
"""A picture's width and height, which decide how it is tiled."""
Grid = tuple[int, int]
"""The rows and columns of a picture's tiles, which an overview follows."""
ONE_VIEW: Grid = (0, 0)
Thinning = Tensor | None
"""(tiles, tokens): for how many picture tokens each stands. Those with 0 are left out, to save time."""

_MOST_TOKENS = 2048
"""In a batch of answers, each of which holds its own copy of the prompt's keys and values."""
_TINY_TILE = 8


def is_same_answer(first: str, second: str) -> bool:
    """But for spaces and letter case, which some tokenizers do not keep."""
    return "".join(first.casefold().split()) == "".join(second.casefold().split())


def _shared_length(*rows: Sequence[int]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))


def _cache_of(output: Any) -> tuple[str, Any]:
    """The keys and values so far, and the name under which the model takes them back."""
    return next((name, value) for name, value in output.items() if isinstance(value, Cache))


def _thinned(counts: Tensor | None, start: int, stop: int) -> dict[str, Tensor]:
    """The library's arguments by which each token from `start` to `stop` weighs as `counts` of its like."""
    if counts is None:
        return {}
    seen = counts[:stop].nonzero()[:, 0]
    seeing = seen[seen >= start, None]
    bias = torch.where(seen < seeing, counts[seen].log(), torch.where(seen == seeing, 0, -torch.inf))
    return {"position_ids": seeing.T, "attention_mask": bias[None, None].to(counts.dtype)}


@dataclass(frozen=True)
class Exchange:
    """A question about pictures, as tokens, and perhaps an answer."""

    prompt: tuple[int, ...]
    kinds: tuple[int, ...] | None
    """The prompt's token types, by which some families choose the tokens that also attend ahead."""
    answer: tuple[int, ...] = ()

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.answer

    def answered(self, answer: Sequence[int]) -> Self:
        return replace(self, answer=tuple(answer))


class Speaker:
    """The tower is never called: `features` are its tokens after the connector, (tiles, tokens, width)."""

    def __init__(self, native: Any, processor: Any, *, reads_prompt_whole: bool) -> None:
        self._native = native
        self._processor = processor
        self._reads_prompt_whole = reads_prompt_whole
        self._picture_token: int = native.config.image_token_id
        self.asking_about = lru_cache(maxsize=1024)(self._asking_about)
        self._grid = lru_cache(maxsize=1024)(self._grid_of)

    @cached_property
    def key(self) -> str:
        """Of all but the weights that decides an answer."""
        text, processor = self._native.config.text_config.to_dict(), self._processor
        settings = {key: value for key, value in text.items() if key not in ("dtype", "_name_or_path")}
        tokenizer = processor.tokenizer.backend_tokenizer.to_str(), processor.tokenizer.special_tokens_map
        reading = processor.to_json_string(), processor.chat_template, tokenizer, sorted(self._stops)
        return content_key(repr((settings, reading)))

    @property
    def device(self) -> torch.device:
        return torch.device(self._native.device)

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
        """The most tiles along a side, even with tiles off: some servers ignore that. 0 if it cuts none."""
        images = self._processor.image_processor
        return (
            -(-images.size["longest_edge"] // images.max_image_size["longest_edge"]) if self.can_tile else 0
        )

    @cached_property
    def most_pictures(self) -> int:
        """In a turn, up to two. Some chat templates place one, whatever they are given."""
        try:
            return self._conversation("Why?", pictures=2).count(self._processor.image_token)
        except (TypeError, TemplateError):  # a template for text alone, which takes no list of parts
            return 0

    def picture_tokens(self, exchange: Exchange) -> int:
        return exchange.prompt.count(self._picture_token)

    def require_sayable(self, text: str) -> None:
        if not is_same_answer(spoken := self.decode(self.words(text)), text):
            raise OvduError(f"The model's tokenizer turns {text!r} into {spoken!r}. Give --say other words.")

    def asking(self, question: str, size: Size | None = None) -> Exchange:
        """About one picture, which without `size` has one view."""
        return self.asking_about(question, self._grid(size) if size and self.is_tiled else ONE_VIEW)

    def _grid_of(self, size: Size) -> Grid:
        cut = self._processor.image_processor(Image.new("RGB", size), return_row_col_info=True)
        return cut["rows"][0][0], cut["cols"][0][0]

    def _asking_about(self, question: str, *grids: Grid, picture_last: bool = False) -> Exchange:
        tokenizer = self._processor.tokenizer
        if marks := [mark for mark in self._picture_marks if mark in question]:
            raise OvduError(f"The question holds {marks[0]}, which stands for a picture. Leave it out.")
        text = self._conversation(question, pictures=len(grids), picture_last=picture_last)
        # Only the tiles' number reaches the prompt, so tiny ones will do.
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
        if (length := inputs.input_ids.shape[1]) > (
            most := self._native.config.text_config.max_position_embeddings
        ):
            raise OvduError(
                f"The question and the picture take {length} tokens, and the model reads {most}. Shorten it."
            )
        kinds = inputs.get("token_type_ids")
        return Exchange(
            tuple(inputs.input_ids[0].tolist()), None if kinds is None else tuple(kinds[0].tolist())
        )

    def words(self, answer: str) -> list[int]:
        """The tokens of `answer` as they follow a prompt, whose last characters can change them."""
        prompt, opening, _ = self._turn
        before, after = map(self._encode, (prompt, prompt + opening + answer if answer else prompt))
        return after[_shared_length(before, after) :]

    @cached_property
    def _stops(self) -> set[int]:
        given = self._native.generation_config.eos_token_id
        return {given} if isinstance(given, int) else set(given or [self._processor.tokenizer.eos_token_id])

    @cached_property
    def stop(self) -> int:
        """The token with which the model ends its turn."""
        return next(
            (token for token in self._encode(self._turn[2]) if token in self._stops), min(self._stops)
        )

    def log_likelihoods(
        self, features: Tensor, exchanges: Sequence[Exchange], thinning: Thinning = None
    ) -> Tensor:
        """Of each exchange's answer."""
        found = zip(self.predictions(features, exchanges, thinning), exchanges, strict=True)
        return torch.stack([rows[range(len(rows)), each.answer].sum() for rows, each in found])

    def predictions(
        self, features: Tensor, exchanges: Sequence[Exchange], thinning: Thinning = None
    ) -> Iterator[Tensor]:
        """For each exchange, the log-probabilities in each place of its answer: (places, vocabulary).

        What they all start with, which is mostly the picture, runs once.
        """
        rows = [exchange.tokens for exchange in exchanges]
        shared = min(_shared_length(*rows), *(len(row) - 1 for row in rows))
        if shared < max(map(self._read_together, exchanges)):
            for exchange in exchanges:
                yield from self.predictions(features, [exchange], thinning)
            return

        inputs, counts = self._inputs(features, exchanges[0], shared), None
        if thinning is not None and exchanges[0].kinds is None:  # token types make masks of their own
            counts = inputs["inputs_embeds"].new_ones(max(map(len, rows)))
            places = [place for place, token in enumerate(rows[0][:shared]) if token == self._picture_token]
            counts[places] = thinning.flatten().to(counts)
            inputs["inputs_embeds"] = inputs["inputs_embeds"][:, counts[:shared] > 0]
        first = min(len(exchange.prompt) for exchange in exchanges) - 1
        start = self._native(
            **inputs, **_thinned(counts, 0, shared), use_cache=True, logits_to_keep=max(1, shared - first)
        )
        size = max(1, _MOST_TOKENS // max(map(len, rows)))
        for place in range(0, len(rows), size):
            yield from self._continue(start, shared, exchanges[place : place + size], counts)

    def _continue(
        self, start: Any, shared: int, exchanges: Sequence[Exchange], counts: Tensor | None
    ) -> Iterator[Tensor]:
        """`start` is the model's output for the first `shared` tokens."""
        tokens = pad_sequence([torch.tensor(each.tokens) for each in exchanges], batch_first=True)
        first, last = min(len(exchange.prompt) for exchange in exchanges) - 1, tokens.shape[1] - 1
        logits = start.logits.expand(len(tokens), -1, -1)
        if shared < last:
            name, shared_cache = _cache_of(start)
            cache = copy.copy(shared_cache)
            cache.layers = list(map(copy.copy, cache.layers))
            cache.batch_repeat_interleave(len(tokens))
            # Padding follows every real token, so none attends to it.
            rest = self._native(
                input_ids=tokens[:, shared:last].to(self.device),
                logits_to_keep=last - max(shared, first),
                **{name: cache, **_thinned(counts, shared, last)},
            )
            logits = torch.cat([logits, rest.logits], dim=1)
        for row, exchange in zip(logits[:, first - last :], exchanges, strict=True):
            yield row[len(exchange.prompt) - 1 - first :][: len(exchange.answer)].float().log_softmax(-1)

    @torch.no_grad()
    def reply(self, features: Tensor, exchange: Exchange, longest: int) -> Tensor:
        """The likeliest token each time, so that the same picture gets the same answer."""
        # Not by `generate`, which takes no embeddings in place of a picture in PaliGemma and Gemma 3.
        inputs: dict[str, Any] = self._inputs(features, exchange, len(exchange.prompt))
        said: list[int] = []
        while len(said) < longest and not self._stops.intersection(said[-1:]):
            output = self._native(**inputs, use_cache=True, logits_to_keep=1)
            inputs = dict([("input_ids", output.logits[:, -1:].argmax(-1)), _cache_of(output)])
            said.append(int(inputs["input_ids"]))
        return torch.tensor(said)

    def decode(self, tokens: Tensor | list[int]) -> str:
        return str(self._processor.tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def _inputs(self, features: Tensor, exchange: Exchange, length: int) -> dict[str, Tensor]:
        """The library's arguments for the first `length` tokens, with the picture in its places."""
        tokens = torch.tensor([exchange.tokens[:length]], device=features.device)
        is_picture = tokens == self._picture_token
        embedded = self._native.get_input_embeddings()(tokens.masked_fill(is_picture, 0))
        inputs = {
            "inputs_embeds": embedded.masked_scatter(is_picture[..., None], features.to(embedded.dtype))
        }
        if exchange.kinds is not None:
            kinds = exchange.kinds + (int(self._reads_prompt_whole),) * len(exchange.answer)
            inputs["token_type_ids"] = torch.tensor([kinds[:length]], device=features.device)
        return inputs

    def _read_together(self, exchange: Exchange) -> int:
        """How many tokens must go through the model in one call."""
        if self._reads_prompt_whole:
            return len(exchange.prompt)
        return len(exchange.prompt) - exchange.prompt[::-1].index(self._picture_token)

    def _conversation(
        self, question: str, answer: str | None = None, *, pictures: int = 1, picture_last: bool = False
    ) -> str:
        if not self.has_chat_template:  # PaliGemma, whose processor ends the prompt itself
            return f"{self._processor.image_token * pictures}{question}{answer or ''}"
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
        tokenizer = self._processor.tokenizer
        return self._processor.image_token, tokenizer.convert_ids_to_tokens(self._picture_token)

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = self._processor.tokenizer.encode(text, add_special_tokens=False)
        return tokens
