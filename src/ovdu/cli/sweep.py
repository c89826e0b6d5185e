"""`ovdu plan`, `ovdu sweep` and `ovdu report`."""

from typing import Annotated

from typer import Argument, Exit, Option, echo

import ovdu
from ovdu.cli import options
from ovdu.cli.console import print_json, reporting, say

_A_JOB_FAILED = 1


def sweep(
    plan: Annotated[str, Argument(metavar="PLAN.toml", help="The plan. ovdu plan prints one to edit.")],
    out: Annotated[str, Option(metavar="SWEEP", help="The sweep folder: new, empty, or one to resume.")],
    scheduler: options.Scheduler = None,
    shard: options.Shard = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the plan, its models and its data, and estimate the work.")
    ] = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Run every job of a plan that is not finished yet."""
    with reporting():
        done = ovdu.sweep(plan, out=out, scheduler=scheduler, shard=shard, dry_run=dry_run, device=device)
    if as_json:
        print_json(done)
    elif dry_run:
        say("The plan is valid, and its models and data are at hand.")
        say(f"Jobs: {done.jobs}, of which finished: {done.already_finished}")
        say(f"Trainings to run: {done.trainings}")
        minutes = (done.seconds or 0) / 60
        length = f"{minutes / 60:,.1f} hours" if minutes > 90 else f"{minutes:.1f} minutes"
        say(f"Time needed: about {length}, in one process on {done.timed_on} here, with an empty cache")
        say(f"Disk needed: about {done.disk_bytes / 1e6:,.0f} MB, besides the cache")
    else:
        say(f"{done.finished} of {done.jobs} jobs are finished ({done.already_finished} were already).")
        for name, reason in done.failed.items():
            say(f"Failed: {name}: {reason}")
        if done.failed:
            say(f"Tracebacks are in {done.folder / 'failures'}. The same command tries these jobs again.")
        say(f"For tables and plots: ovdu report {done.folder}")
    if done.failed:
        raise Exit(_A_JOB_FAILED)


def plan(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="Such as table1. Leave it out for a list.")
    ] = None,
) -> None:
    """Print the plan for one of the paper's tables or figures, to save and edit."""
    from ovdu.sweeps.shipped import plan_titles

    with reporting():
        if name is None:
            for each, title in plan_titles().items():
                say(f"{each:<8} {title}")
        else:
            echo(ovdu.plan(name), nl=False)


def report(
    folders: Annotated[list[str], Argument(metavar="RUN|SWEEP...", help="Sweeps to merge, or runs.")],
    out: Annotated[
        str | None,
        Option(metavar="DIR", help="For sweeps. Default: SWEEP/report for one, and ./report for several."),
    ] = None,
    base: options.Base = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Write the tables, plots and page of sweeps, or a run's page again."""
    with reporting():
        pages = list(map(str, ovdu.write_report(*folders, out=out, base=base, device=device)))
    if as_json:
        print_json({"pages": pages})
    else:
        for page in pages:
            say(f"Page: {page}")
