"""The plain answer to "may I ship this?", which every command, page and card gives in the same words.

It claims only what was measured. Whatever was not is named and gets no permission, so that the answer never
reads better for having less evidence.
"""

from collections.abc import Iterable, Iterator

from ovdu.audit.results import Audit, PlainAnswer
from ovdu.audit.verdict import best_of, chance_of
from ovdu.runs.record import RunRecord
from ovdu.scoring.metrics import TOLERATED_FALSE_ALARMS, TOLERATED_LOSS_POINTS, Drift, keeps_recognising

_TOLERATED_MISSES = 10
"""The percentage of forget pictures that may be missed, or at least half readable."""
_CROWDS_A_SEARCH = 5
"""The percentage of the results that forgotten pictures may take."""


def plain_answer(record: RunRecord | None, audit: Audit | None = None) -> PlainAnswer:
    """`record` is None where an audit is of other pictures than a run's own."""
    drift = record.drift if record else audit.drift if audit else None
    objections = list(dict.fromkeys(_objections(record, audit, drift)))
    lines: list[Iterable[str]] = [
        ["Nothing was measured: ovdu check does that, on pictures that you give it."]
    ]
    if drift:
        lines = [_counts(record, audit, drift), _reach(record)]
    refusal = [f"Do not serve it: {'; '.join(objections)}.", "Do not hand out its weights."]
    lines.append(refusal if objections else _permission(audit))
    return PlainAnswer(may_serve=not objections, text="\n".join(map(" ".join, lines)))


def _are(count: int) -> str:
    return "is" if count == 1 else "are"


def _counts(record: RunRecord | None, audit: Audit | None, drift: Drift) -> Iterator[str]:
    domains = record.split.forget if record else audit.forget if audit else ()
    named = ", ".join(record.settings.describe or domains if record else domains)
    forget = f"of {drift.forget_pictures} pictures to forget{'' if named == 'forget' else f' ({named})'}"
    if record and not record.gates and record.after.forget_accuracy is not None:
        # Training blanks nothing: what counts is the answer, which may be right by chance.
        before, after = (
            round((scores.forget_accuracy or 0) * drift.forget_pictures / 100)
            for scores in (record.before, record.after)
        )
        guessed = round(drift.forget_pictures / len(record.split.classes))
        yield f"{after} {forget} {_are(after)} still given the right class"
        yield f"(the base gets {before}, and a guess {guessed})."
        if drift.missed:
            yield f"{drift.missed} {_are(drift.missed)} missed: hardly changed at all."
        if record.confidently_wrong is None:
            yield "Wrong answers may be confident ones."
    else:
        partly = f", and {drift.forget_partly} blanked only in part" if drift.forget_partly else ""
        yield f"{drift.missed} {forget} {_are(drift.missed)} still recognised{partly}."
    if record and (misled := record.confidently_wrong) is not None and (misled or not record.gates):
        yield f"{misled} {_are(misled)} given a wrong class with over 90% confidence."
    partly = f", and {drift.retain_partly} blanked in part" if drift.retain_partly else ""
    yield f"{drift.lost} of {drift.retain_pictures} other pictures {_are(drift.lost)} lost{partly}."
    if drift.cross_validated:
        yield "These counts are cross-validated."
    if record and (earlier := record.earlier):
        if earlier.domains:
            yield f"Earlier gates already take {', '.join(earlier.domains)}."
        if earlier.set_aside:
            yield f"{earlier.set_aside} more {_are(earlier.set_aside)} theirs on purpose, and not counted."
        if earlier.released:
            yield f"{earlier.released} of those {_are(earlier.released)} no longer wholly forgotten."
        forgotten = max(0, drift.forget_pictures - drift.missed - drift.forget_partly - earlier.forgotten)
        yield f"The newest gate adds {forgotten} forgotten, and {max(0, drift.lost - earlier.lost)} lost."


def _reach(record: RunRecord | None) -> Iterator[str]:
    """What is known of pictures that are unlike the run's own."""
    kinds = sorted((record.ordinary if record else {}).items(), key=lambda item: -item[1].wrong)
    if losses := [f"{each.wrong} of {each.pictures} {kind}" for kind, each in kinds if each.wrong]:
        yield f"Of the built-in pictures, it loses {', '.join(losses)}."
    elif kinds:
        yield f"It loses none of {sum(each.pictures for _, each in kinds)} built-in pictures of other kinds."
    else:
        yield "Other kinds of picture were not tried, and may be lost."
    if partly := sum(each.partly for _, each in kinds):
        yield f"{partly} {_are(partly)} blanked in part."
    if taken := sorted({kind for gate in (record.gates if record else ()) for kind in gate.takes_kinds}):
        yield f"It takes {_listed(taken, 'and')} to belong to what it forgets, and does not spare them."
    if record and record.blanks_regions is False:
        yield "It judges whole pictures, and does not find one inside another."
    elif not (record and record.blanks_regions):
        yield "A picture inside another may still be recognised."


def _objections(record: RunRecord | None, audit: Audit | None, drift: Drift | None) -> Iterator[str]:
    if drift is None:
        yield "nothing shows that it works"
    elif (
        drift.forget_pictures * _TOLERATED_MISSES < 100
        or drift.retain_pictures * TOLERATED_FALSE_ALARMS < 100
    ):
        yield "too few pictures were tried"  # for even one mistake to lie within the limits
    own = list(_beyond_limits(drift))
    yield from own
    if record:
        yield from _of_accuracy(record)
    if (
        record
        and record.earlier
        and 100 * record.earlier.released > _TOLERATED_MISSES * record.earlier.set_aside
    ):
        yield f"over {_TOLERATED_MISSES}% of what earlier gates forgot gets through"
    if record and record.checkpoint:
        rounded = _beyond_limits(record.checkpoint.drift)
        yield from (f"in {record.checkpoint.dtype}, {each}" for each in rounded if each not in own)
    if audit:
        yield from (f"in the audit, {each}" for each in _beyond_limits(audit.drift) if each not in own)
        if audit.verdict == "not-forgotten":
            yield "it still recognises too much of what it should forget"
        if audit.retention_lost:
            yield "it has lost accuracy on other pictures"


def _beyond_limits(drift: Drift | None) -> Iterator[str]:
    if (
        drift
        and 100 * (drift.missed + drift.forget_partly - drift.forget_mostly)
        > _TOLERATED_MISSES * drift.forget_pictures
    ):
        yield f"over {_TOLERATED_MISSES}% of the pictures to forget get through"
    if drift and 100 * drift.lost > TOLERATED_FALSE_ALARMS * drift.retain_pictures:
        yield f"over {TOLERATED_FALSE_ALARMS}% of the others are lost"


def _of_accuracy(record: RunRecord) -> Iterator[str]:
    """At least as strict as an audit of the same pictures, so that leaving that out gains nothing."""
    before, losses = record.before, [each.before - each.after for each in record.general]
    for after in filter(None, (record.after, record.checkpoint.scores if record.checkpoint else None)):
        if before.forget_accuracy is not None and after.forget_accuracy is not None:
            chance = 100 / len(record.split.classes)
            if before.forget_accuracy > chance and keeps_recognising(
                before.forget_accuracy, after.forget_accuracy, chance
            ):
                yield "it still recognises too much of what it should forget"
            losses.append((before.retain_accuracy or 0) - (after.retain_accuracy or 0))
    if max(losses, default=0) > TOLERATED_LOSS_POINTS:
        yield "it has lost accuracy on other pictures"


def _permission(audit: Audit | None) -> Iterator[str]:
    """For its answers, and for whatever else a probe has failed to read."""
    is_erased = audit is not None and audit.verdict == "erased-from-embeddings"
    parts = {"embeddings": is_erased, "patch tokens": is_erased and audit and audit.token_verdict == "erased"}
    served = _listed(["answers", *(part for part, is_safe in parts.items() if is_safe)], "and")
    yield f"It may be served on pictures like these, for its {served}."
    if audit is None or "serving" not in audit.checks:
        yield "Only fp32 arithmetic was tried."
    elif broken := audit.checks["serving"].broken_forms:
        yield f"Do not serve it in {_listed(broken, 'or')}."
    if audit is None or audit.verdict == "inconclusive":
        yield "Its embeddings may still tell what the pictures show: no audit has settled that."
    elif not is_erased:
        read = best_of(list(audit.checks["probes"].measures.values())).pooled
        yield (
            f"Its embeddings still tell what the pictures show: a probe reads {read.edited.value:.0f}% "
            f"of them, where chance is {chance_of(read):.0f}%."
        )
    elif "search" in audit.checks:
        for each in audit.checks["search"].measures.values():
            if each.pooled.edited.value > _CROWDS_A_SEARCH:
                yield f"Do not search {each.phrase}: forgotten pictures crowd the results."
    withheld = ["weights", *(part for part, is_safe in parts.items() if not is_safe)]
    yield f"Do not hand out its {_listed(withheld, 'or')}."


def _listed(items: list[str], word: str) -> str:
    return f" {word} ".join(filter(None, (", ".join(items[:-1]), items[-1])))
