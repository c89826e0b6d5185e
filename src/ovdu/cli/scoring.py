"""Commands that use a model or a finished run: `eval`, `predict`, `ask`, `scan` and `export`."""

from typing import Annotated

from typer import Argument, Context, Option

import ovdu
from ovdu.cli import options
from ovdu.cli.console import print_json, print_skipped, reporting, say
from ovdu.cli.summaries import print_drift, print_scores
from ovdu.config import LONGEST_ANSWER, MIN_BOX_SCORE
from ovdu.data.catalogue import Skipped

_Images = Annotated[list[str], Argument(metavar="IMAGE...", help="Pictures, or folders of them.")]


def evaluate(
    context: Context,
    model: options.Model,
    data: options.Data = None,
    forget: options.Forget = None,
    test_per_cell: options.TestPerCell = None,
    seed: options.Seed = None,
    templates: options.Templates = None,
    domains: options.Domains = None,
    layout: options.Layout = None,
    class_names: options.ClassNames = None,
    columns: options.Columns = None,
    imagenet_classes: Annotated[
        str | None, Option(metavar="all|present", help="Which compete, where the data has only some.")
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Score a model's zero-shot accuracy. A run on its own data is scored on its test pictures."""
    with reporting():
        result = ovdu.evaluate(**options.typed(context))
    if as_json:
        print_json(result)
    elif result.drift:
        print_drift(result.drift)
    else:
        print_scores({f"{result.pictures} pictures, {result.classes} classes": result})


def predict(
    context: Context,
    model: options.Model,
    images: _Images,
    labels: Annotated[list[str], Option(metavar="A,B,...", help="The labels to choose among, or @FILE.")],
    templates: options.Templates = None,
    min_score: Annotated[
        float | None, Option(help=f"Of a detector's boxes. Default: {MIN_BOX_SCORE}.")
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Say what a model calls each picture, or where a detector draws boxes."""
    from ovdu.commands.predict import predictions

    skipped: list[Skipped] = []
    with reporting():
        found = predictions(**options.typed(context), skipped=skipped)
        if as_json:
            print_json(list(found))
        for each in found:
            answer = f"{each.label} ({each.scores[each.label]:.1%})" if each.label else "no box"
            say(f"{each.path}: {'forgotten' if each.forgotten else answer}")
            for box in each.boxes or ():
                corners = f"{box.left:.0f}, {box.top:.0f} to {box.right:.0f}, {box.bottom:.0f}"
                say(f"  {box.label} ({box.score:.1%}) at {corners}")
    print_skipped(skipped)


def ask(
    context: Context,
    model: options.Model,
    images: _Images,
    question: Annotated[str, Option(metavar="TEXT", help="What to ask about each picture.")],
    max_tokens: Annotated[int | None, Option(help=f"The longest answer. Default: {LONGEST_ANSWER}.")] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Ask a generative model about each picture."""
    with reporting():
        answers = ovdu.ask(**options.typed(context))
    print_skipped(answers.skipped)
    if as_json:
        print_json(answers)
        return
    for each in answers:
        say(f"{each.path}: {each.answer}")


def scan(
    context: Context,
    run: options.Run,
    folder: Annotated[str, Argument(metavar="FOLDER", help="Pictures, at any depth.")],
    out: Annotated[
        str | None, Option(metavar="FILE.csv", help="Write the rows there. The same command goes on from it.")
    ] = None,
    scheduler: options.Scheduler = None,
    shard: options.Shard = None,
    base: options.Base = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """List how far the edit moves each picture's embedding, and mark those that it forgets."""
    from ovdu.commands.scan import scanned

    pictures, forgotten, skipped = 0, 0, []
    with reporting():
        if as_json:
            print_json(ovdu.scan(**options.typed(context)))
            return
        for row in scanned(**options.typed(context)):
            if isinstance(row, Skipped):
                skipped.append(row)
                continue
            if not (out or pictures):
                say(f"{'drift':6}  {'':9}  path")
            if not out:
                gate = f"  ({row.gate})" if row.gate else ""
                say(f"{row.drift:.4f}  {'forgotten' if row.forgotten else 'kept':9}  {row.path}{gate}")
            pictures, forgotten = pictures + 1, forgotten + row.forgotten
    print_skipped(skipped)
    say(f"The edit forgets {forgotten} of {pictures} pictures.{f' Rows: {out}' if out else ''}")


def export(
    context: Context,
    run: options.Run,
    data: options.MovedData = None,
    dtype: Annotated[
        str | None,
        Option(metavar="float32|float16|bfloat16", help="Save in this type, and score the saved file."),
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="A new folder, in place of the run's model/.")
    ] = None,
    base: options.Base = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Rebuild a run's checkpoint from its edit."""
    with reporting():
        result = ovdu.export(**options.typed(context))
    if as_json:
        print_json(result)
        return
    if result.scores and result.scores.accuracy is not None:
        print_scores({"Run": ovdu.open_run(run).after, f"Saved as {result.dtype}": result.scores})
    elif result.drift:
        print_drift(result.drift)
    say(f"Checkpoint: {result.folder}")
