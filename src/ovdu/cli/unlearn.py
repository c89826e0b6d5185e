"""`ovdu unlearn`."""

from functools import partial
from typing import Annotated

from typer import Context, Option

import ovdu
from ovdu.cli import options
from ovdu.cli.console import print_json, reporting
from ovdu.cli.summaries import print_run, run_json
from ovdu.config import DEFAULT_SAY, SplitSettings
from ovdu.errors import OvduError

_of_split = partial(options.setting, SplitSettings, panel="Split")


def unlearn(
    context: Context,
    out: Annotated[str, Option(metavar="RUN", help="The run folder to write: new, or empty.")],
    data: options.Data = None,
    forget: options.Forget = None,
    describe: Annotated[
        list[str] | None,
        Option(
            metavar="WORDS[,WORDS]", help="What the pictures to forget are, where nobody has sorted them."
        ),
    ] = None,
    unlike: options.Unlike = None,
    model: options.ModelOption = None,
    say: Annotated[
        str | None,
        Option(metavar="TEXT", help=f"What a generative model answers about them. Default: {DEFAULT_SAY}"),
    ] = None,
    regions: Annotated[
        bool, Option("--regions", help="Have the gate find the domain inside other pictures too.")
    ] = False,
    method: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE.py:NAME",
            help="gate, which is the default; tms, the paper's; neggrad-fisher, neggrad, adu, semu, sam; "
            "or your own.",
        ),
    ] = None,
    preset: Annotated[
        str | None,
        Option(
            metavar="default|paper|plain",
            help="What works, the paper exactly, or its losses alone.",
        ),
    ] = None,
    seen_fraction: Annotated[float | None, _of_split("seen_fraction")] = None,
    seen: Annotated[list[str] | None, _of_split("seen", "CLASS,...")] = None,
    shots: Annotated[int | None, _of_split("shots")] = None,
    seed: options.Seed = None,
    test_per_cell: options.TestPerCell = None,
    epochs: Annotated[
        int | None, Option(help="Passes over the training pictures, in place of a fixed number of steps.")
    ] = None,
    select: Annotated[
        bool, Option("--select", help="Choose settings on validation pictures of seen classes.")
    ] = False,
    general: Annotated[
        list[str] | None, Option(metavar="DATA", help="A labelled set to score before and after. Repeatable.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="FOLDER", help="Pictures of anything else that must stay. Repeatable."),
    ] = None,
    config: Annotated[
        str | None, Option(metavar="FILE", help="Settings in TOML, or a run.json to replay.")
    ] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any other setting. Repeatable.")
    ] = None,
    templates: options.Templates = None,
    domains: options.Domains = None,
    layout: options.Layout = None,
    class_names: options.ClassNames = None,
    columns: options.Columns = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Make a model forget a domain, and write the checkpoint with its evidence."""
    with reporting():
        flags, settings = options.typed(context, "assignments"), options.settings(assignments)
        if twice := sorted(flags.keys() & settings.keys()):
            raise OvduError(f"'{twice[0]}' is given both by its flag and by --set. Keep one.")
        run = ovdu.unlearn(**flags, **settings)
    if as_json:
        print_json(run_json(run))
    else:
        print_run(run)
