"""`ovdu audit`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import ovdu
from ovdu.cli.console import FAILED, Given, Json, err, print_answer, print_json, print_table, reporting, say
from ovdu.report.templating import figure

if TYPE_CHECKING:
    from ovdu.evaluation.audit.results import Audit, Check, Contrast

_REQUIRE = (
    "Exit with status 1 below this verdict, or if retention is lost. From the weakest, they are "
    "not-forgotten, inconclusive, hidden, erased-from-embeddings."
)


def audit(
    given: Given,
    require: Annotated[str | None, Option(metavar="VERDICT", help=_REQUIRE)] = None,
    as_json: Json = False,
) -> None:
    from ovdu.evaluation.audit.results import strength

    with reporting():
        if require is not None:
            strength(require)  # a mistyped verdict must not wait for the audit
        result = ovdu.audit_model(**given)
    if as_json:
        print_json(result)
    else:
        if result.answer:
            print_answer(result.answer)
        print_audit(result)
        _say_where(result, given.get("out") or (None if given.get("forget") else given["model"]))
    if require is not None and not result.meets(require):
        below = f"The verdict {result.verdict} is below the required {require}."
        cause = result.retention_lost or result.refusal
        err.print(f"No verdict holds. {cause}" if cause else below, soft_wrap=True)
        raise Exit(FAILED)


def print_audit(audit: "Audit") -> None:
    say(f"Audit of forgetting {', '.join(audit.forget)}, in % of held-out pictures or queries:")
    print_table(("", "Base", "Edited (95%)", "Chance"), _rows(audit))
    for check in audit.checks.values():
        if check.attacks:
            _print_attacks(check)
        elif check.forms:
            say("\n" + "\n".join(check.notes))
        elif check.labels or not check.measures:
            say(f"\n{check.labels_in_words}" if check.labels else f"\n{check.title}: {' '.join(check.notes)}")
    if audit.target_note:
        say(f"\n{audit.target_note}")
    say(f"\nVerdict: {audit.verdict}. {audit.reason}")
    if audit.would_settle:
        say(f"To settle it: {audit.would_settle}")
    say(f"Patch tokens: {audit.token_verdict}. {audit.token_reason}")
    say(f"With the embeddings: {audit.with_embeddings}")
    say(f"With the weights: {audit.with_weights}")
    for warning in audit.damage or ("None found.",):
        say(f"Collateral damage: {warning}")


def _print_attacks(check: "Check") -> None:
    say(f"\n{check.title}. {check.description}")
    rows, notes = [], []
    for attack in check.attacks.values():
        title, before = attack.title[0].upper() + attack.title[1:], attack.before
        if before and attack.attacked:
            scores = (
                before.base.value,
                before.edited.value,
                attack.attacked.value,
                before.chance,
                attack.undone,
            )
            rows.append(
                (f"{title}\n  {attack.detail}", *(figure(each, 0) for each in scores), attack.outcome)
            )
        else:
            rows.append((title, *[""] * 5, attack.outcome))
            notes.append(f"{title} was not tried: {attack.detail}")
    print_table(("", "Base", "Edited", "Attacked", "Guess", "Undone", ""), rows)
    say("\n".join((*notes, *check.notes)))


def _say_where(audit: "Audit", folder: str | None) -> None:
    from ovdu.commands.audit import NOT_STORED
    from ovdu.runs.folder import PAGE

    if folder is None:
        say("\nTo keep this audit and get its page, add --out DIR.")
    elif not any(warning.startswith(NOT_STORED) for warning in audit.warnings):
        say(f"\nPage: {Path(folder) / PAGE}")


def _rows(audit: "Audit") -> Iterator[tuple[str, ...]]:
    """The pooled figures, and for the two that decide the verdict, seen and unseen classes as well."""
    from ovdu.evaluation.audit.accuracy import USUAL
    from ovdu.evaluation.audit.results import best_of

    probes = list(audit.checks["probes"].measures.values())
    deciding = [audit.checks["zero-shot"].measures[USUAL], best_of(probes) if probes else None]
    for check in audit.checks.values():
        if check.measures:
            yield (check.title,)
        for key, measure in check.measures.items():
            if not key.startswith("class/"):
                yield _row(f"  {measure.title}", measure.pooled)
            if measure in deciding and measure.seen and measure.unseen:
                yield _row("    seen classes", measure.seen)
                yield _row("    unseen classes", measure.unseen)


def _row(title: str, figures: "Contrast") -> tuple[str, ...]:
    edited = figures.edited
    interval = f"({edited.low:.0f}–{edited.high:.0f})"
    return title, figure(figures.base.value), f"{edited.value:.1f} {interval:>9}", figure(figures.chance)
