"""For each command: call its public function with the arguments that were typed, and print the result."""

import tomllib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, TypeVar

from typer import Argument, Exit, Option, echo

import ovdu
from ovdu.cli.console import (
    FAILED,
    Given,
    Json,
    print_drift,
    print_json,
    print_list,
    print_run,
    print_scores,
    print_skipped,
    print_table,
    reporting,
    run_json,
    say,
)
from ovdu.commands import arguments
from ovdu.config import setting_key, unset_if_none
from ovdu.data.catalogue import Skipped
from ovdu.errors import OvduError

R = TypeVar("R")


def _call(
    function: Callable[..., R], given: Given, as_json: bool, to_json: Callable[[R], Any] | None = None
) -> R:
    """Call a public function. With `--json`, print its result and end the command."""
    with reporting():
        result = function(**given)
    if as_json:
        print_json(to_json(result) if to_json else result)
        raise Exit
    return result


def demo(given: Given, as_json: Json = False) -> None:
    from ovdu.data.demo import CREDIT
    from ovdu.runs.folder import PAGE

    def to_json(outcomes: dict[str, Any]) -> dict[str, Any]:
        return {name: run_json(each.run) | {"audit": each.audit} for name, each in outcomes.items()}

    for each in _call(ovdu.demo, given, as_json, to_json).values():
        print_run(each.run)
        say(f"Verdict of the audit: {each.audit.verdict}. {each.audit.reason}")
        say(f"Open {each.run.folder / PAGE}. The checkpoint is model/, beside it.")
    say(CREDIT)


def unlearn(given: Given, as_json: Json = False) -> None:
    with reporting():
        settings = {setting_key(key): _setting(value) for key, value in given.pop("settings", {}).items()}
        if twice := sorted(given.keys() & settings.keys()):
            raise OvduError(f"'{twice[0]}' is given both by its flag and by --set. Keep one.")
    print_run(_call(ovdu.unlearn, given | settings, as_json, run_json))


def _setting(value: str) -> Any:
    """A value of `--set` stays text for its setting to parse, unless it is `none` or a TOML list or table."""
    if value[0] in "[{":
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(f"x = {value}")["x"]
    return unset_if_none(value)


def sort(given: Given, as_json: Json = False) -> None:
    result = _call(ovdu.sort, given, as_json)
    say(", ".join(f"{count} {label}" for label, count in result.counts.items()))
    say(str(result.styles))
    if result.counts["unsure"]:
        say("Those that stay unsure are left out of both sides.")
    say(f"Next, correct them in {result.page}")
    say("Its Save button downloads the corrected manifest, and shows this command with that file's name:")
    say(f"  ovdu unlearn ~/Downloads/corrected-DATE-TIME.csv {result.unlearn_flags}")
    say(f"{result.manifest} lacks the page's corrections: give it only if you make none there.")


def amend(given: Given, as_json: Json = False) -> None:
    print_run(_call(ovdu.amend, given, as_json, run_json))


def check(given: Given, as_json: Json = False) -> None:
    with reporting():
        result = ovdu.check(**given)
    if as_json:
        print_json(result)
    else:
        say(f"{'PASS' if result.passed else 'FAIL'}. {result.summary}")
        if result.commands:
            say(f"To mend it: {result.commands[0]}\nThen: {result.commands[1]}")
        say(f"\n{result.answer.text}\n" if result.answer else "")
        for each in result.sets:
            counts = f"{each.wrong} of {each.pictures} {'missed' if each.side == 'forget' else 'lost'}"
            say(f"{'pass' if each.passed else 'FAIL'}  {each.path}: {counts}")
            for file in each.unreadable:
                say(f"      cannot read {file.path}: {file.reason}")
        say(f"Page: {result.page}" if result.page else "For a page of the wrong pictures, add --out DIR.")
    if not result.passed:
        raise Exit(FAILED)


def evaluate(given: Given, as_json: Json = False) -> None:
    result = _call(ovdu.evaluate, given, as_json)
    if result.drift:
        print_drift(result.drift)
    else:
        print_scores({f"{result.pictures} pictures, {result.classes} classes": result})


def predict(given: Given, as_json: Json = False) -> None:
    from ovdu.commands.predict import predictions

    skipped: list[Skipped] = []
    with reporting():
        found = predictions(arguments.parse(arguments.Predict, **given), skipped)
        if as_json:
            print_json(list(found))
        for each in found:
            answer = f"{each.label} ({each.scores[each.label]:.1%})" if each.label else "no box"
            say(f"{each.path}: {'forgotten' if each.forgotten else answer}")
            for box in each.boxes or ():
                corners = f"{box.left:.0f}, {box.top:.0f} to {box.right:.0f}, {box.bottom:.0f}"
                say(f"  {box.label} ({box.score:.1%}) at {corners}")
    print_skipped(skipped)


def ask(given: Given, as_json: Json = False) -> None:
    with reporting():
        answers = ovdu.ask(**given)
    print_skipped(answers.skipped)
    if as_json:
        print_json(answers)
    else:
        say("\n".join(f"{each.path}: {each.answer}" for each in answers))


def scan(given: Given, as_json: Json = False) -> None:
    from ovdu.commands.scan import scanned

    out, pictures, forgotten, skipped = given.get("out"), 0, 0, []
    if as_json:
        _call(ovdu.scan, given, as_json)
    with reporting():
        for row in scanned(arguments.parse(arguments.Scan, **given)):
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


def export(given: Given, as_json: Json = False) -> None:
    result = _call(ovdu.export, given, as_json)
    if result.scores and result.scores.accuracy is not None:
        print_scores({"Run": ovdu.open_run(given["run"]).after, f"Saved as {result.dtype}": result.scores})
    elif result.drift:
        print_drift(result.drift)
    say(f"Checkpoint: {result.folder}")


def entanglement(given: Given, as_json: Json = False) -> None:
    result = _call(ovdu.entanglement, given, as_json)
    say(f"Overlap of {', '.join(result.settings.forget)} with the rest, from 0 (orthogonal) to 1 (the same):")
    rows = []
    for layer in result.layers:
        cosines = layer.mean_cosine, layer.shuffled_mean_cosine, layer.vector_similarity[0][0]
        rows.append((layer.layer, *(f"{cosine:.2f}" for cosine in cosines)))
    print_table(("Layer", "Mean cosine", "Domains shuffled", "Top vectors"), rows)
    if "out" in given:
        say(f"Plots and figures: {given['out']}")


def inspect(given: Given, as_json: Json = False) -> None:
    found = _call(ovdu.inspect_data, given, as_json)
    rows = [(label, *(str(found.counts[name][label]) for name in found.domains)) for label in found.classes]
    totals = "All", *(str(found.by_domain[name]) for name in found.domains)
    print_table(("", *found.domains), [*rows, totals])
    say(f"{found.images} usable pictures in {len(found.domains)} domains and {len(found.classes)} classes.")
    print_list("Gaps", (f"{name} has no {label}" for name, label in found.gaps))
    print_list("Duplicates", (" = ".join(group) for group in found.duplicates))
    print_list("Near copies", (" ~ ".join(group) for group in found.near_copies))
    print_list("Skipped", (f"{skipped.path}: {skipped.reason}" for skipped in found.skipped))


def sweep(given: Given, as_json: Json = False) -> None:
    with reporting():
        done = ovdu.sweep(**given)
    if as_json:
        print_json(done)
    elif "dry_run" in given:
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
        raise Exit(FAILED)


def report(given: Given, as_json: Json = False) -> None:
    write = partial(ovdu.write_report, *given.pop("folders"))
    for page in _call(write, given, as_json, lambda pages: {"pages": pages}):
        say(f"Page: {page}")


def plan(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="Name a plan, or leave this out for a list.")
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


def cache(
    clear: Annotated[bool, Option("--clear", help="Remove every entry.")] = False, as_json: Json = False
) -> None:
    """Show or clear the cache. OVDU_CACHE moves it or turns it 'off', and OVDU_CACHE_GB bounds it."""
    usage = _call(ovdu.cache_usage, {"clear": clear}, as_json)
    if usage.folder is None:
        say("The cache is off.")
    else:
        size = f"{usage.bytes / 1e9:.2f} of {usage.limit_bytes / 1e9:g} GB"
        say(f"{usage.folder}: {usage.entries} entries, {size}.")
