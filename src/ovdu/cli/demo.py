"""`ovdu demo`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

import ovdu
from ovdu.cli import options
from ovdu.cli.console import print_json, print_table, reporting, say
from ovdu.cli.summaries import run_json, score_rows
from ovdu.config import DEMO_FOLDER
from ovdu.report.templating import figure

if TYPE_CHECKING:
    from ovdu.commands.demo import Outcome


def demo(
    context: Context,
    out: Annotated[
        str | None, Option(metavar="DIR", help=f"For the pictures and both runs. Default: {DEMO_FOLDER}.")
    ] = None,
    model: options.ModelOption = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Watch a real model forget line drawings, by the paper's method and by the gate."""
    from ovdu.commands.billboard import BILLBOARD
    from ovdu.data.demo import CREDIT
    from ovdu.runs.folder import PAGE

    with reporting():
        outcomes = ovdu.demo(**options.typed(context))
    if as_json:
        print_json({method: run_json(each.run) | {"audit": each.audit} for method, each in outcomes.items()})
        return
    split = next(iter(outcomes.values())).run.split
    for method, each in outcomes.items():
        say(f"{method}: open {each.run.folder / PAGE}. The checkpoint is model/, beside it.")
        say(f"{each.run.answer.text}\n")
    say(f"Forgetting line drawings, having seen {len(split.seen)} of {len(split.classes)} classes:")
    print_table(("", "Base", *outcomes), _rows(outcomes))
    say(f"A drawing inside a photo, before and after: {outcomes['gate'].run.folder.parent / BILLBOARD}")
    say(CREDIT)


def _rows(outcomes: dict[str, "Outcome"]) -> Iterator[tuple[str, ...]]:
    from ovdu.evaluation.audit.results import best_of

    runs, audits = [each.run for each in outcomes.values()], [each.audit for each in outcomes.values()]
    yield from score_rows([runs[0].before, *(run.after for run in runs)])
    probes = [list(audit.checks["probes"].measures.values()) for audit in audits]
    base = max(measure.pooled.base.value for measure in probes[0])
    edited = (best_of(measures).pooled.edited.value for measures in probes)
    yield "Best probe on line drawings", *map(figure, (base, *edited))
    yield "Verdict", "", *(audit.verdict for audit in audits)
    yield "Patch tokens", "", *(str(audit.token_verdict) for audit in audits)
