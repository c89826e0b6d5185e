"""Running a generative VLM's language model on picture features: scoring given answers, and generating."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from ovdu.models.generative.prompter import Exchange, Prompter, shared_length

Thinning = Tensor | None
"""(tiles, tokens): subsamples the picture tokens, to save time. A token with count n stands for n tokens."""

_MOST_TOKENS = 2048
"""The size limit of a batch of answers, each of which holds its own copy of the prompt's KV cache."""


def _cache_of(output: Any) -> tuple[str, Any]:
    """The name of the argument that takes the KV cache, and the cache."""
    return next((name, value) for name, value in output.items() if isinstance(value, Cache))


def _thinned(counts: Tensor | None, start: int, stop: int) -> dict[str, Tensor]:
    """Positions and a causal mask for the tokens from `start` to `stop`, without those whose count is 0.

    Adding log n to the attention logit of a token makes it weigh as much as n equal tokens.
    """
    if counts is None:
        return {}
    keys = counts[:stop].nonzero()[:, 0]
    queries = keys[keys >= start, None]
    bias = torch.where(keys < queries, counts[keys].log(), torch.where(keys == queries, 0, -torch.inf))
    return {"position_ids": queries.T, "attention_mask": bias[None, None].to(counts.dtype)}


class LanguageModel:
    """The tower is never called: `features` are its tokens after the connector, (tiles, tokens, width)."""

    def __init__(self, native: Any, processor: Any, *, is_prefix_lm: bool) -> None:
        self._native, self._is_prefix_lm = native, is_prefix_lm
        self.prompter = Prompter(native, processor)

    @property
    def device(self) -> torch.device:
        return torch.device(self._native.device)

    def log_likelihoods(self, features: Tensor, exchanges: Sequence[Exchange]) -> Tensor:
        """The log-likelihood of each exchange's answer."""
        found = zip(self.predictions(features, exchanges), exchanges, strict=True)
        return torch.stack([rows[range(len(rows)), each.answer].sum() for rows, each in found])

    def predictions(
        self, features: Tensor, exchanges: Sequence[Exchange], thinning: Thinning = None
    ) -> Iterator[Tensor]:
        """For each exchange, the log-probabilities at each position of its answer: (positions, vocabulary).

        Their common prefix, which is mostly the picture, runs only once.
        """
        rows = [exchange.tokens for exchange in exchanges]
        shared = min(shared_length(*rows), *(len(row) - 1 for row in rows))
        if shared < max(map(self._bidirectional_length, exchanges)):
            for exchange in exchanges:
                yield from self.predictions(features, [exchange], thinning)
            return

        inputs, counts = self._inputs(features, exchanges[0], shared), None
        if thinning is not None and exchanges[0].token_types is None:  # token types make masks of their own
            counts = inputs["inputs_embeds"].new_ones(max(map(len, rows)))
            is_picture = torch.tensor(rows[0][:shared], device=counts.device) == self.prompter.picture_token
            counts[:shared][is_picture] = thinning.flatten().to(counts)
            inputs["inputs_embeds"] = inputs["inputs_embeds"][:, counts[:shared] > 0]
        first = min(len(exchange.prompt) for exchange in exchanges) - 1
        start = self._native(
            **inputs, **_thinned(counts, 0, shared), use_cache=True, logits_to_keep=max(1, shared - first)
        )
        size = max(1, _MOST_TOKENS // max(map(len, rows)))
        for index in range(0, len(rows), size):
            yield from self._continue(start, shared, exchanges[index : index + size], counts)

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
        """Decode greedily, so that the same picture always gets the same answer."""
        # `generate` would not do: in PaliGemma and Gemma 3, it takes no embeddings in place of a picture.
        inputs: dict[str, Any] = self._inputs(features, exchange, len(exchange.prompt))
        generated: list[int] = []
        while len(generated) < longest and not self.prompter.stops.intersection(generated[-1:]):
            output = self._native(**inputs, use_cache=True, logits_to_keep=1)
            inputs = dict([("input_ids", output.logits[:, -1:].argmax(-1)), _cache_of(output)])
            generated.append(int(inputs["input_ids"]))
        return torch.tensor(generated)

    def _inputs(self, features: Tensor, exchange: Exchange, length: int) -> dict[str, Tensor]:
        """The library's arguments for the first `length` tokens, with `features` at the picture tokens."""
        tokens = torch.tensor([exchange.tokens[:length]], device=features.device)
        is_picture = tokens == self.prompter.picture_token
        embedded = self._native.get_input_embeddings()(tokens.masked_fill(is_picture, 0))
        inputs = {
            "inputs_embeds": embedded.masked_scatter(is_picture[..., None], features.to(embedded.dtype))
        }
        if exchange.token_types is not None:
            types = exchange.token_types + (int(self._is_prefix_lm),) * len(exchange.answer)
            inputs["token_type_ids"] = torch.tensor([types[:length]], device=features.device)
        return inputs

    def _bidirectional_length(self, exchange: Exchange) -> int:
        """How many leading tokens may attend ahead, and so must go through the model in one call."""
        if self._is_prefix_lm:
            return len(exchange.prompt)
        return len(exchange.prompt) - exchange.prompt[::-1].index(self.prompter.picture_token)
