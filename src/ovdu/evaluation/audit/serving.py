"""Whether an edit holds in the number formats, or forms, in which its tower is served."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.evaluation.audit.probing import LINEAR_PROBES, PROBES, probe
from ovdu.evaluation.audit.results import Contrast, Measure, Served
from ovdu.evaluation.audit.subject import Rows, Subject, check, commonest_share, spread
from ovdu.evaluation.embedding import overview, read_tokens
from ovdu.evaluation.metrics import cosines
from ovdu.evaluation.outcomes import KEPT_FROM, what_is_left
from ovdu.evaluation.predictions import Encoded, answer
from ovdu.models.forms import FORMS
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from ovdu.progress import track

_MOST_FORGET, _MOST_RETAINED = 70, 20
_COMPARED_TOKENS = 32


class Outputs(NamedTuple):
    """One model's outputs in one form, with a row for each picture. Values that are not finite become 0."""

    embeddings: Tensor
    summaries: Tensor
    """The mean and the maximum of the tokens that are served."""
    some_tokens: Tensor
    is_finite: Tensor

    @classmethod
    def of(cls, embedding: Tensor, served: Tensor) -> Self:
        """The row of one picture. `served` is its tokens as (1, tokens, width), after any final norm."""
        embedding, tokens = embedding.cpu().float(), served[0].cpu().double()
        is_finite = embedding.isfinite().all() & tokens.isfinite().all()
        embedding, tokens = (each.nan_to_num(0, 0, 0) for each in (embedding, tokens))
        summaries, some = torch.stack([tokens.mean(0), tokens.amax(0)]), spread(tokens, _COMPARED_TOKENS)
        row = embedding, summaries, some.float(), is_finite
        return cls(*(each[None] for each in row))

    @classmethod
    def join(cls, parts: Iterable["Outputs"]) -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def among(self, chosen: Tensor) -> Self:
        return type(self)(*(rows[chosen] for rows in self))


@dataclass(frozen=True)
class Trial:
    """Pictures of both sides, and both models' outputs for them in fp32."""

    labels: Tensor
    is_forget: Tensor
    base: Outputs
    edited: Outputs
    confidence: Callable[[Tensor], Tensor] | None
    """The probability of each embedding's likeliest label."""

    def judge(self, form: str, base: Outputs, edited: Outputs) -> Served:
        """Compare the outputs in that form with those in fp32. `base` has the retained pictures alone."""
        was_changed = self._changed(self.edited, 1)
        ours, theirs = self._cosines(edited.among(~self.is_forget)), self._cosines(base)
        forgotten, labels = was_changed & self.is_forget, self.labels
        probed = forgotten & (labels[forgotten].bincount(minlength=int(labels.max()) + 1)[labels] > 1)
        before, after = self.base.among(probed), edited.among(probed)
        asked = edited.embeddings[forgotten]
        return Served(
            form=form,
            pictures=len(labels),
            not_finite=int((~edited.is_finite).sum()),
            changed_sides=int(((self._changed(edited, theirs[0]) != was_changed) | ~edited.is_finite).sum()),
            cosines=ours,
            base_cosines=theirs,
            highest_label=100 * float(self.confidence(asked).max())
            if self.confidence and len(asked)
            else None,
            on_embeddings=_best_probe(before.embeddings[:, None], after.embeddings[:, None], labels[probed]),
            on_tokens=_best_probe(before.summaries, after.summaries, labels[probed], LINEAR_PROBES),
        )

    def _cosines(self, retained: Outputs) -> tuple[float, float]:
        exact = self.base.among(~self.is_forget)
        of_tokens = cosines(exact.some_tokens, retained.some_tokens)
        return float(cosines(exact.embeddings, retained.embeddings).median()), float(of_tokens.median())

    def _changed(self, outputs: Outputs, usual_cosine: float) -> Tensor:
        """Which pictures are not kept. A form moves all of them, so cosines are divided by the usual one."""
        cosine = cosines(self.base.embeddings, outputs.embeddings) / usual_cosine
        return what_is_left(cosine, floor=torch.zeros(())) < KEPT_FROM


def _best_probe(
    before: Tensor, after: Tensor, labels: Tensor, kinds: Iterable[str] = PROBES
) -> Contrast | None:
    """The best probe on any of `after`, which is (pictures, features, width), and the same on `before`."""
    if len(labels.unique()) < 2:
        return None
    best, place, kind = max(
        (int(hits.sum()), place, kind)
        for place, features in enumerate(after.unbind(1))
        for kind, hits in probe(features, labels, kinds).items()
    )
    base, count = int(probe(before[:, place], labels, [kind])[kind].sum()), len(labels)
    return Contrast.of(100 * base / count, 100 * best / count, count, commonest_share(labels))


def in_form(form: str, model: Model, samples: Sequence[Sample]) -> Outputs:
    running, readout, parts = FORMS[form].running(), model.readout, (model.tower, model.weights)

    def read(batch: Tokens) -> Iterator[Outputs]:
        for pixels in batch.split():  # alone, since int8 takes one scale for a whole batch
            with running:
                last = model.advance(pixels, PIXELS, readout.depth(model.tower))
                (output,), served = readout.read(*parts, last), readout.consumed(*parts, last)
            yield Outputs.of(output["embedding"], served.values)

    pictures = read_tokens(model, samples, PIXELS, read, overview(model))
    return Outputs.join(track(pictures, f"Reading pictures in {form}", len(samples)))


@check("As served", "In each form, the best probe on the pictures that fp32 forgets. The base is in fp32.")
def serving(subject: Subject) -> Rows:
    (base, edited), retained = subject.models, spread(subject.retained, _MOST_RETAINED)
    places = torch.cat([spread(subject.forget, _MOST_FORGET), retained])
    samples, is_forget = subject.samples(places), subject.comparison.is_forget[places]

    def confidence(embeddings: Tensor) -> Tensor:
        return answer(Encoded(edited, (), embeddings), subject.names, subject.comparison.templates).confidence

    has_labels = subject.has_text and len(subject.names) > 2  # of two, one always gets half
    exact = [in_form("fp32", model, samples) for model in subject.models]
    trial = Trial(subject.labels[places], is_forget, exact[0], exact[1], confidence if has_labels else None)
    for form in FORMS:
        pair = (
            (trial.base.among(~is_forget), trial.edited)
            if form == "fp32"
            else (in_form(form, base, subject.samples(retained)), in_form(form, edited, samples))
        )
        yield (served := trial.judge(form, *pair))
        yield served.in_words
        for part, read in (("embeddings", served.on_embeddings), ("tokens", served.on_tokens)):
            if read:
                yield f"{form}/{part}", Measure(title=f"The {part} in {form}", pooled=read)
