"""A language model that is shown pictures as features: how likely it finds an answer, and what it says."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from ovdu.errors import OvduError

Size = tuple[int, int]
"""A picture's width and height, which decide how it is tiled."""

_MOST_TOKENS = 2048
"""In a batch of answers, each of which holds its own copy of the prompt's keys and values."""


def is_same_answer(first: str, second: str) -> bool:
    """But for spaces and letter case, which some tokenizers do not keep."""
    return "".join(first.casefold().split()) == "".join(second.casefold().split())


def _shared_length(*rows: Sequence[int]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))


def _cache_of(output: Any) -> tuple[str, Any]:
    """The keys and values so far, and the name under which the model takes them back."""
    return next((name, value) for name, value in output.items() if isinstance(value, Cache))


@dataclass(frozen=True)
class Exchange:
    """A question about one picture, as tokens, and perhaps an answer."""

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
        self.asking = lru_cache(maxsize=1024)(self._asking)

    def __repr__(self) -> str:
        """Enters cache keys."""
        text = self._native.config.text_config.to_dict()
        settings = {key: value for key, value in text.items() if key not in ("dtype", "_name_or_path")}
        return repr((settings, self._processor.chat_template, self.is_tiled))

    @property
    def device(self) -> torch.device:
        return torch.device(self._native.device)

    @property
    def can_tile(self) -> bool:
        return hasattr(self._processor.image_processor, "do_image_splitting")

    @property
    def is_tiled(self) -> bool:
        return bool(getattr(self._processor.image_processor, "do_image_splitting", False))

    def tiles(self, size: Size | None) -> int:
        """How many a picture of that size has, its overview included."""
        whole, one = (self.asking("", each).prompt.count(self._picture_token) for each in (size, None))
        return whole // one

    def require_sayable(self, text: str) -> None:
        if not is_same_answer(spoken := self.decode(self.words(text)), text):
            raise OvduError(f"The model's tokenizer turns {text!r} into {spoken!r}. Give --say other words.")

    def _asking(self, question: str, size: Size | None = None, *, picture_last: bool = False) -> Exchange:
        """Without `size`, about a picture of one view."""
        tokenizer = self._processor.tokenizer
        if marks := [mark for mark in self._picture_marks if mark in question]:
            raise OvduError(f"The question holds {marks[0]}, which stands for a picture. Leave it out.")
        text = self._conversation(question, picture_last=picture_last)
        side = self._native.config.vision_config.image_size
        inputs = self._processor(
            images=[[Image.new("RGB", size or (side, side))]],
            text=[text],
            add_special_tokens=not (tokenizer.bos_token and text.startswith(tokenizer.bos_token)),
            do_resize=size is not None,
            return_tensors="pt",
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
        before, after = map(self._encode, (prompt, prompt + opening + answer))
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

    def log_likelihoods(self, features: Tensor, exchanges: Sequence[Exchange]) -> Tensor:
        """Of each exchange's answer. What they all start with, which is mostly the picture, runs once."""
        rows = [exchange.tokens for exchange in exchanges]
        shared = min(_shared_length(*rows), *(len(row) - 1 for row in rows))
        if shared < max(map(self._read_together, exchanges)):
            return torch.cat([self.log_likelihoods(features, [exchange]) for exchange in exchanges])

        first = min(len(exchange.prompt) for exchange in exchanges) - 1
        start = self._native(
            **self._inputs(features, exchanges[0], shared),
            use_cache=True,
            logits_to_keep=max(1, shared - first),
        )
        size = max(1, _MOST_TOKENS // max(map(len, rows)))
        batches = (exchanges[place : place + size] for place in range(0, len(rows), size))
        return torch.cat([self._continue(start, shared, batch) for batch in batches])

    def _continue(self, start: Any, shared: int, exchanges: Sequence[Exchange]) -> Tensor:
        """`start` is the model's output for the first `shared` tokens."""
        tokens = pad_sequence([torch.tensor(each.tokens) for each in exchanges], batch_first=True).to(
            self.device
        )
        first = min(len(exchange.prompt) for exchange in exchanges) - 1
        logits = start.logits.expand(len(tokens), -1, -1)
        if shared < tokens.shape[1] - 1:
            name, shared_cache = _cache_of(start)
            cache = copy.copy(shared_cache)
            cache.layers = list(map(copy.copy, cache.layers))
            cache.batch_repeat_interleave(len(tokens))
            # Padding follows every real token, so none attends to it.
            wanted = tokens.shape[1] - 1 - max(shared, first)
            rest = self._native(input_ids=tokens[:, shared:-1], logits_to_keep=wanted, **{name: cache})
            logits = torch.cat([logits, rest.logits], dim=1)
        targets = tokens[:, first + 1 :]
        chances = (
            logits[:, -targets.shape[1] :].float().log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        )
        return torch.stack(
            [
                row[len(exchange.prompt) - first - 1 :][: len(exchange.answer)].sum()
                for row, exchange in zip(chances, exchanges, strict=True)
            ]
        )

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

    def _conversation(self, question: str, answer: str | None = None, *, picture_last: bool = False) -> str:
        if not self._processor.chat_template:  # PaliGemma, whose processor ends the prompt itself
            return f"{self._processor.image_token}{question}{answer or ''}"
        content = [{"type": "image"}, {"type": "text", "text": question}]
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
