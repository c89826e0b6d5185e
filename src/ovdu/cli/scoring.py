"""Commands that use a model or a finished run: `eval`, `predict`, `scan` and `export`."""

from typing import Annotated

from typer import Argument, Context, Option

import ovdu
from ovdu.cli import options
from ovdu.cli.console import print_json, reporting, say
from ovdu.cli.summaries import print_drift, print_scores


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
        print_scores({f"{result.pictures} pictures": result})


def predict(
    context: Context,
    model: options.Model,
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="Pictures, or folders of them.")],
    labels: Annotated[list[str], Option(metavar="A,B,...", help="The labels to choose among, or @FILE.")],
    templates: options.Templates = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Say what a model calls each picture."""
    with reporting():
        predictions = ovdu.predict(**options.typed(context))
    if as_json:
        print_json(predictions)
        return
    for prediction in predictions:
        say(f"{prediction.path}: {prediction.label} ({prediction.scores[prediction.label]:.1%})")


def scan(
    run: options.Run,
    folder: Annotated[str, Argument(metavar="FOLDER", help="Pictures, at any depth.")],
    base: options.Base = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """List how far the edit moves each picture's embedding, and mark those that it forgets."""
    with reporting():
        result = ovdu.scan(run, folder, base=base, device=device)
    if as_json:
        print_json(result)
        return
    say(f"{'drift':6}  {'':9}  path")
    for picture in result.pictures:
        say(f"{picture.drift:.4f}  {'forgotten' if picture.forgotten else 'kept':9}  {picture.path}")
    forgotten = sum(picture.forgotten for picture in result.pictures)
    say(f"The edit forgets {forgotten} of {len(result.pictures)} pictures.")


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
