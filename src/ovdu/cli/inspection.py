"""Commands that load no model: `inspect` and `cache`."""

from typing import Annotated

from typer import Context, Option

import ovdu
from ovdu.cli import options
from ovdu.cli.console import print_json, print_list, print_table, reporting, say


def inspect(
    context: Context,
    data: options.Data = None,
    domains: options.Domains = None,
    layout: options.Layout = None,
    class_names: options.ClassNames = None,
    columns: options.Columns = None,
    as_json: options.Json = False,
) -> None:
    """Count the pictures of each domain and class, and find gaps, duplicates and unreadable files."""
    with reporting():
        found = ovdu.inspect_data(**options.typed(context))
    if as_json:
        print_json(found)
        return
    rows = [(label, *(str(found.counts[name][label]) for name in found.domains)) for label in found.classes]
    print_table(
        ("", *found.domains), [*rows, ("All", *(str(found.by_domain[name]) for name in found.domains))]
    )
    say(f"{found.images} usable pictures in {len(found.domains)} domains and {len(found.classes)} classes.")
    print_list("Gaps", (f"{name} has no {label}" for name, label in found.gaps))
    print_list("Duplicates", (" = ".join(group) for group in found.duplicates))
    print_list("Near copies", (" ~ ".join(group) for group in found.near_copies))
    print_list("Skipped", (f"{skipped.path}: {skipped.reason}" for skipped in found.skipped))


def cache(
    clear: Annotated[bool, Option("--clear", help="Remove every entry.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show or clear the cache. OVDU_CACHE moves it or is 'off', and OVDU_CACHE_GB bounds it."""
    with reporting():
        usage = ovdu.cache_usage(clear=clear)
    if as_json:
        print_json(usage)
    elif usage.folder is None:
        say("The cache is off.")
    else:
        size = f"{usage.bytes / 1e9:.2f} of {usage.limit_bytes / 1e9:g} GB"
        say(f"{usage.folder}: {usage.entries} entries, {size}.")
