"""`ovdu sort` and `ovdu amend`."""

from typing import Annotated

from typer import Argument, Context, Option

import ovdu
from ovdu.cli import options
from ovdu.cli.console import print_json, reporting, say
from ovdu.cli.summaries import print_run, run_json


def sort(
    context: Context,
    folder: Annotated[str, Argument(metavar="FOLDER", help="Pictures, at any depth.")],
    describe: Annotated[list[str], Option(metavar="WORDS[,WORDS]", help="What the pictures to forget are.")],
    out: Annotated[str, Option(metavar="DIR", help="A folder for manifest.csv and review.html.")],
    unlike: options.Unlike = None,
    model: options.ModelOption = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Sort a heap of pictures by words, into a manifest and a page to correct it in."""
    with reporting():
        result = ovdu.sort(**options.typed(context))
    if as_json:
        print_json(result)
        return
    say(", ".join(f"{count} {pile}" for pile, count in result.counts.items()))
    say(str(result.styles))
    if result.counts["unsure"]:
        say("Those that stay unsure are left out of both sides.")
    say(f"Next, correct them in {result.page}")
    say("Its Save button downloads the corrected manifest, and shows this command with that file's name:")
    say(f"  ovdu unlearn ~/Downloads/corrected-DATE-TIME.csv {result.unlearn_flags}")
    say(f"{result.manifest} lacks the page's corrections: give it only if you make none there.")


def amend(
    context: Context,
    run: options.Run,
    out: Annotated[str, Option(metavar="RUN2", help="The run folder to write: new, or empty.")],
    must_forget: Annotated[
        list[str] | None, Option(metavar="PATH", help="A picture or folder to pin as forgotten. Repeatable.")
    ] = None,
    must_keep: Annotated[
        list[str] | None, Option(metavar="PATH", help="A picture or folder to pin as kept. Repeatable.")
    ] = None,
    failed: Annotated[bool, Option("--failed", help="Pin what the run's failed checks got wrong.")] = False,
    remove: Annotated[list[str] | None, Option(metavar="NAME", help="A gate to lift. Repeatable.")] = None,
    gate: Annotated[
        str | None, Option(metavar="NAME", help="The gate that takes the pins. Default: the latest.")
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Pin pictures to a side, or lift a gate, in a new run."""
    with reporting():
        amended = ovdu.amend(**options.typed(context))
    if as_json:
        print_json(run_json(amended))
        return
    print_run(amended)
