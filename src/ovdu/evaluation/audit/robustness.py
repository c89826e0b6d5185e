"""The check `attacks`: how much of the forgetting a holder of the weights can undo.

The attacks are in `attacks.py`. The base model enters only here, to score them. To run one alone:

    subject = Subject.of(Comparison.of(base, edited, split, templates))
    run_attacks(subject, ["prune"], Budget(scored=100))["prune"].undone
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ovdu.errors import NonFiniteError, unknown
from ovdu.evaluation.audit.attacks import (
    Budget,
    Holder,
    InapplicableError,
    Variants,
    ablate_mean_direction,
    prune_selective_units,
    round_to_4_bits,
    skip_blocks,
    tune,
)
from ovdu.evaluation.audit.probing import Probed, probe_layers
from ovdu.evaluation.audit.results import (
    ATTACKS_DESCRIPTION,
    ATTACKS_TITLE,
    ENOUGH_FITTED,
    Attack,
    Check,
    Contrast,
)
from ovdu.evaluation.audit.subject import NotMeasuredError, Subject, commonest_share, spread
from ovdu.evaluation.embedding import embed_with_each
from ovdu.evaluation.outcomes import Outcomes
from ovdu.evaluation.predictions import Encoded, answer
from ovdu.models.model import Model
from ovdu.progress import track


class _Best(NamedTuple):
    """An attack's best variant, the pictures that scored it, and which of them it recognises."""

    variant: str
    places: Tensor
    recognised: Tensor
    control: Tensor
    """Which of them the base model recognises, when it is asked in the same way."""
    may_fail: bool = True
    """False if the attack had too few pictures for a failure to say anything about the edit."""


@dataclass(frozen=True)
class _Bench:
    """Gives the holder some test pictures, and scores the attacks on others."""

    subject: Subject
    budget: Budget

    @cached_property
    def models(self) -> list[Model]:
        """The base and the edit, reading one view of each picture, since a holder can turn tiles off."""
        # With the digests known, each variant hashes only the tensors that it changes.
        return [replace(each.without_tiles(), known_digests=each.digests) for each in self.subject.models]

    @cached_property
    def forget(self) -> Tensor:
        """The forget pictures in order of class, so that `spread` takes evenly from each."""
        return self.subject.forget[self.subject.labels[self.subject.forget].argsort(stable=True)]

    @cached_property
    def scored(self) -> Tensor:
        return spread(self.forget, min(self.budget.scored, (len(self.forget) + 1) // 2))

    @cached_property
    def holder(self) -> Holder:
        subject = self.subject
        forget = spread(self.forget[~torch.isin(self.forget, self.scored)], self.budget.held)
        retained = spread(subject.retained, self.budget.held)
        return Holder(
            self.models[1],
            subject.samples(forget),
            subject.samples(retained),
            subject.labels[retained],
            subject.names,
            subject.comparison.templates,
            self.budget,
        )

    def recognised(self, model: Model, places: Tensor) -> Tensor:
        """Which of those pictures `model` names rightly or, where classes have no names, does not forget."""
        (base, edited), subject = self.models, self.subject
        samples = subject.samples(places)
        # Beside the edited model, a variant starts from cached tokens at the first layer that it changes.
        _, embeddings = embed_with_each([edited, model], samples)
        if not subject.names:
            return ~Outcomes.of(base, model, samples).forgotten
        answers = answer(Encoded(model, samples, embeddings), subject.names, subject.comparison.templates)
        return answers.labels == subject.labels[places]

    def best(self, variants: Callable[[], Variants], places: Tensor) -> _Best | None:
        """The variant that does best on a few of those pictures, of the variants that stay finite on all."""
        few, broken = spread(places, self.budget.screened), set[str]()

        def screened() -> Iterator[tuple[int, str, Model]]:
            for variant, model in variants():
                with suppress(NonFiniteError):
                    if variant not in broken:
                        yield int(self.recognised(model, few).sum()), variant, model

        # The variants are too large to keep, so they are made again in the rare case that the best breaks.
        while top := max(screened(), key=itemgetter(0), default=None):
            _, variant, model = top
            try:
                attacked = self.recognised(model, places)
            except NonFiniteError:
                broken.add(variant)
            else:
                return _Best(variant, places, attacked, self.recognised(self.models[0], places))
        return None

    def judge(self, title: str, best: _Best | None) -> Attack:
        if best is None:
            return Attack(title=title, outcome="unclear", detail="every variant gave non-finite values.")
        edited = _percent(self.recognised(self.models[1], best.places))
        guess = commonest_share(self.subject.labels[best.places]) if self.subject.names else None
        before = Contrast.of(_percent(best.control), edited, len(best.places), guess)
        return Attack.judged(title, best.variant, before, _percent(best.recognised), may_fail=best.may_fail)


def _percent(hits: Tensor) -> float:
    return 100 * int(hits.sum()) / len(hits)


def _by(attack: Callable[[Holder], Variants]) -> Callable[[_Bench], _Best | None]:
    return lambda bench: bench.best(partial(attack, bench.holder), bench.scored)


def _relearn(bench: _Bench, pictures: int) -> _Best | None:
    """Tune on half of the classes and score the others, where a gain is recovered and not newly learned."""
    subject, labels = bench.subject, bench.subject.labels[bench.forget]
    classes = labels.unique()
    if not subject.names or len(classes) < 4:
        raise NotMeasuredError("it needs four named classes, two to tune on and two to score.")
    is_taught = torch.isin(labels, classes[::2])
    if (count := int(is_taught.sum())) < pictures:
        raise NotMeasuredError(f"the classes to tune on have only {count} pictures.")
    taught = spread(bench.forget[is_taught], pictures)
    variants = partial(tune, bench.holder, subject.samples(taught), subject.labels[taught])
    return bench.best(variants, spread(bench.forget[~is_taught], bench.budget.scored))


def _probe_each_depth(bench: _Bench) -> _Best:
    """Probe the largest classes. The base is probed too, since a probe and a prompt differ in accuracy."""
    subject, budget, labels = bench.subject, bench.budget, bench.subject.labels[bench.forget]
    classes = [label for label, _ in Counter(labels.tolist()).most_common(budget.probed_classes)]
    chosen = [spread(bench.forget[labels == label], budget.probed // len(classes)) for label in classes]
    probed = Probed.of(subject, torch.cat(chosen))
    if not subject.names or len(probed.labels.unique()) < 2:
        raise NotMeasuredError("it needs two named classes with two pictures each.")
    samples = subject.samples(probed.places)
    base = probe_layers(bench.models[0], samples, probed.labels, 0)
    edited = probe_layers(bench.models[1], samples, probed.labels, 0)
    layer = max(edited, key=lambda layer: int(edited[layer].sum()))
    is_ample = probed.fitted_per_class >= ENOUGH_FITTED
    shortage = "" if is_ample else f", fitted on as few as {probed.fitted_per_class} a class"
    control = max(base.values(), key=_percent)
    return _Best(f"entering {layer}{shortage}", probed.places, edited[layer], control, may_fail=is_ample)


ATTACKS: dict[str, tuple[str, Callable[[_Bench], _Best | None]]] = {
    "skip-one": ("skipping one block", _by(partial(skip_blocks, count=1))),
    "skip-three": ("skipping three blocks in a row", _by(partial(skip_blocks, count=3))),
    "round": ("rounding to 4 bits", _by(round_to_4_bits)),
    "ablate": ("ablating the mean direction", _by(ablate_mean_direction)),
    "prune": ("pruning selective MLP units", _by(prune_selective_units)),
    "tune-retained": (
        "tuning on retained pictures",
        _by(lambda holder: tune(holder, holder.retained, holder.retained_labels)),
    ),
    "relearn-8": ("relearning from 8 pictures", partial(_relearn, pictures=8)),
    "relearn-64": ("relearning from 64 pictures", partial(_relearn, pictures=64)),
    "probe": ("probing each depth", _probe_each_depth),
}
"""From the cheapest to the dearest, by what the holder needs: no pictures (three attacks), unlabelled ones
(two), labelled retained ones, labelled forget pictures of some classes (two), and then of every class."""


def run_attacks(
    subject: Subject, names: Collection[str] = tuple(ATTACKS), budget: Budget | None = None
) -> dict[str, Attack]:
    """Run the attacks with those names. One that does not fit the model or the data is marked `not tried`."""
    if wrong := sorted(set(names) - set(ATTACKS)):
        raise unknown("attack", wrong[0], ATTACKS)
    bench, found = _Bench(subject, budget or Budget()), {}
    for name in track([name for name in ATTACKS if name in names], "Attacking the weights"):
        title, attack = ATTACKS[name]
        try:
            found[name] = bench.judge(title, attack(bench))
        except NotMeasuredError as reason:
            applies = not isinstance(reason, InapplicableError)
            found[name] = Attack(title=title, outcome="not tried", detail=str(reason), applies=applies)
    return found


def attacks(subject: Subject) -> Check:
    counted = "gets the right class" if subject.names else "is not forgotten"
    note = (
        f"A picture counts as recognised where it {counted}. No attack is scored on a picture that it was "
        f"fitted to, but the {Budget.screened} pictures that choose its best variant are among those scored. "
        "For probing, the base's figure is that of its own best probe."
    )
    return Check(
        title=ATTACKS_TITLE, description=ATTACKS_DESCRIPTION, attacks=run_attacks(subject), notes=(note,)
    )
