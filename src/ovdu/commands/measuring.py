"""A record's figures: of the weights that ship, against the original base, or else cross-validated."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ovdu.commands.job import Job
from ovdu.config import SplitSettings
from ovdu.data.catalogue import Sample
from ovdu.data.messages import warn_of
from ovdu.data.ordinary import held_out_pictures
from ovdu.data.split.drawing import Split
from ovdu.domain.piles import Heap
from ovdu.evaluation.audit.subject import spread
from ovdu.evaluation.comparison import Comparison
from ovdu.evaluation.embedding import overview
from ovdu.evaluation.evidence import today
from ovdu.evaluation.metrics import ErrorCount
from ovdu.evaluation.outcomes import Mistake, Outcomes, mistakes_in
from ovdu.methods.gate.ledger import ledger_of
from ovdu.models.model import Model
from ovdu.progress import note
from ovdu.runs.record import Base, Coverage, EarlierGates, Side, library_versions

Fields = dict[str, Any]
"""Some of a `RunRecord`'s."""

_MOST_TILED = 24
"""Of each domain: what the plain answer needs, and a few that pins may take."""


def with_affordable_test(job: Job, model: Model) -> Split:
    """A picture in tiles costs as much as a hundred plain ones, so by default only a few are scored.

    A heap's counts need all of its pictures.
    """
    split = job.split
    if not model.is_tiled or job.heap or job.settings.test_per_cell != SplitSettings().test_per_cell:
        return split
    domains = [sample.domain for sample in split.test]
    places = (torch.tensor([each == name for each in domains]).nonzero()[:, 0] for name in set(domains))
    test = [split.test[place] for place in sorted(torch.cat([spread(each, _MOST_TILED) for each in places]))]
    if len(test) < len(split.test):
        note(
            f"Scored {len(test)} of the {len(split.test)} test pictures, since this model cuts each into "
            "tiles. Give another --test-per-cell, or use ovdu check, to score more."
        )
    return split.testing_on(test)


def of_weights(base: Model, edited: Model) -> Fields:
    ledger = ledger_of(edited)
    grown = base.with_new_blocks(ledger.blocks)
    changed = (name for name in grown.weights if edited.digests[name] != grown.digests[name])
    return {
        "base": Base(
            name=base.name, revision=base.revision, library=base.library.name, fingerprint=base.fingerprint
        ),
        "versions": library_versions(base.library.name),
        "has_add_ons": bool(edited.add_ons),
        "changed_weights": sum(int((edited.weights[name] != grown.weights[name]).sum()) for name in changed),
        "edited_fingerprint": edited.fingerprint,
        "gates": ledger.records,
        "styles": ledger.records[-1].styles if ledger.gates else None,
        "blanks_regions": bool(ledger.region_weight) if ledger.gates else None,
        "talks": edited.readout.question is not None,
        "is_tiled": edited.is_tiled,
        "date": today(),
    }


def of_pictures(comparison: Comparison) -> Fields:
    split, is_forget = comparison.split, comparison.is_forget
    ordinary, lost = of_ordinary_pictures(comparison.before.model, comparison.after.model)
    return {
        "before": comparison.before.scores,
        "after": comparison.after.scores,
        "drift": comparison.drift,
        "split": split.record(),
        "confidently_wrong": len(comparison.misled) if split.classes else None,
        "ordinary": ordinary,
        "mistakes": (*mistakes_in(comparison.outcomes, split.test, is_forget), *lost),
    }


def of_ordinary_pictures(base: Model, edited: Model) -> tuple[dict[str, ErrorCount], tuple[Mistake, ...]]:
    """What gates do to the held-out built-in pictures, but for the kinds that they are meant to take."""
    gates = ledger_of(edited).records
    taken = {kind for gate in gates for kind in gate.takes_kinds}
    samples = [sample for sample in held_out_pictures() if sample.domain not in taken] if gates else []
    is_forget = torch.zeros(len(samples), dtype=torch.bool)
    mistakes = mistakes_in(
        Outcomes.of(base, edited, samples, overview(base)), samples, is_forget, built_in=True
    )
    sizes, lost = Counter(each.domain for each in samples), Counter(each.kind for each in mistakes)
    return {kind: ErrorCount(pictures=size, wrong=lost[kind]) for kind, size in sizes.items()}, mistakes


def no_better_than(
    blank: Mapping[Sample, Tensor], comparison: Comparison, measured: Fields, *, cross_validated: bool
) -> Fields:
    """Counts for pictures that the gate has been shown: by the tokens that it would blank had it not been.

    The weights count where they do worse, as they may on tiles or beside a pin.
    """
    samples, forget = list(blank), comparison.split.forget
    is_forget = torch.tensor([sample.domain in forget for sample in samples])
    shipped = Outcomes.as_served(comparison.before.model, comparison.after.model, samples, is_forget)
    found = shipped.or_worse(dict(enumerate(Outcomes.by_tokens(blank.values()).each)), is_forget)
    cosines = measured["drift"].model_dump(include={"forget_median_cosine", "retain_median_cosine"})
    drift = found.error_rates(is_forget).model_copy(update=cosines | {"cross_validated": cross_validated})
    built_in = (each for each in measured["mistakes"] if each.built_in)
    return {"drift": drift, "mistakes": (*mistakes_in(found, samples, is_forget), *built_in)}


def beside_earlier_gates(
    base: Model, start: Model, edited: Model, split: Split, heap: Sequence[Sample]
) -> tuple[Collection[Sample], EarlierGates | None]:
    """The pictures that count, and what `start` does to them all.

    A retained domain that it mostly forgets does not count, since that is no loss. Nor does any picture of a
    `heap` that it forgets, where nothing says which domain that is of.
    """
    samples = heap or split.test
    if start.fingerprint == base.fingerprint:
        return dict.fromkeys(samples), None
    is_forget = torch.tensor([sample.domain in split.forget for sample in samples])
    found = Outcomes.as_served(base, start, samples, is_forget)
    is_gone = found.wrong(is_forget) != is_forget
    members = {name: torch.tensor([each.domain == name for each in samples]) for name in split.domains}
    domains = tuple(name for name, own in members.items() if is_gone[own].float().mean() > 0.5)
    is_meant = is_gone if heap else torch.tensor([sample.domain in domains for sample in samples])
    counts = is_forget | ~is_meant
    if counts.equal(is_forget):  # nothing would be left to retain, which is a loss like any other
        counts = torch.ones_like(counts)
    were_gone = list(compress(samples, found.forgotten & ~counts))
    now = Outcomes.as_served(base, edited, were_gone, torch.ones(len(were_gone), dtype=torch.bool))
    if aside := [name for name in domains if name not in split.forget and not counts.all()]:
        note(f"Earlier gates already take {', '.join(aside)}, which is therefore not counted as lost.")
    earlier = EarlierGates(
        domains=domains,
        set_aside=int((~counts).sum()),
        released=int((~now.forgotten).sum()),
        forgotten=int((is_gone & is_forget).sum()),
        lost=int((is_gone & counts & ~is_forget).sum()),
    )
    return dict.fromkeys(compress(samples, counts)), earlier


def coverage_of(heap: Heap, base: Model, edited: Model, set_aside: Collection[Sample]) -> Coverage:
    """Every picture that was handed in with a side, through the weights."""
    left_out = {sample.sha256 for sample in set_aside}
    samples = [sample for sample in heap.samples if heap.side(sample) and sample.sha256 not in left_out]
    is_forget = torch.tensor([heap.side(sample) > 0 for sample in samples])
    found = Outcomes.as_served(base, edited, samples, is_forget)
    is_wrong = found.wrong(is_forget)
    wrong = tuple(Side.of(samples[place].name, not is_forget[place]) for place in is_wrong.nonzero()[:, 0])
    warn_of(
        "Pictures that were handed in and are still on the wrong side, which ovdu amend can pin",
        [f"{each.path} ({'lost' if each.side == 'forget' else 'not forgotten'})" for each in wrong],
    )
    return Coverage(pictures=len(samples), wrong_side=wrong)
