"""A language model that is shown pictures as features: how likely it finds an answer, and what it says."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from ovdu.models.generative.prompter import Exchange, Prompter, shared_length

Thinning = Tensor | None
"""(tiles, tokens): for how many picture tokens each stands. Those with 0 are left out, to save time."""

_MOST_TOKENS = 2048
"""In a batch of answers, each of which holds its own copy of the prompt's keys and values."""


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


class LanguageModel:
    """The tower is never called: `features` are its tokens after the connector, (tiles, tokens, width)."""

    def __init__(self, native: Any, processor: Any, *, reads_prompt_whole: bool) -> None:
        self._native, self._reads_prompt_whole = native, reads_prompt_whole
        self.prompter = Prompter(native, processor)

    @property
    def device(self) -> torch.device:
        return torch.device(self._native.device)

    def log_likelihoods(self, features: Tensor, exchanges: Sequence[Exchange]) -> Tensor:
        """Of each exchange's answer."""
        found = zip(self.predictions(features, exchanges), exchanges, strict=True)
        return torch.stack([rows[range(len(rows)), each.answer].sum() for rows, each in found])

    def predictions(
        self, features: Tensor, exchanges: Sequence[Exchange], thinning: Thinning = None
    ) -> Iterator[Tensor]:
        """For each exchange, the log-probabilities in each place of its answer: (places, vocabulary).

        What they all start with, which is mostly the picture, runs once.
        """
        rows = [exchange.tokens for exchange in exchanges]
        shared = min(shared_length(*rows), *(len(row) - 1 for row in rows))
        if shared < max(map(self._read_together, exchanges)):
            for exchange in exchanges:
                yield from self.predictions(features, [exchange], thinning)
            return

        inputs, counts = self._inputs(features, exchanges[0], shared), None
        if thinning is not None and exchanges[0].kinds is None:  # token types make masks of their own
            counts = inputs["inputs_embeds"].new_ones(max(map(len, rows)))
            places = [
                place for place, token in enumerate(rows[0][:shared]) if token == self.prompter.picture_token
            ]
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
        while len(said) < longest and not self.prompter.stops.intersection(said[-1:]):
            output = self._native(**inputs, use_cache=True, logits_to_keep=1)
            inputs = dict([("input_ids", output.logits[:, -1:].argmax(-1)), _cache_of(output)])
            said.append(int(inputs["input_ids"]))
        return torch.tensor(said)

    def _inputs(self, features: Tensor, exchange: Exchange, length: int) -> dict[str, Tensor]:
        """The library's arguments for the first `length` tokens, with the picture in its places."""
        tokens = torch.tensor([exchange.tokens[:length]], device=features.device)
        is_picture = tokens == self.prompter.picture_token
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
        return len(exchange.prompt) - exchange.prompt[::-1].index(self.prompter.picture_token)
