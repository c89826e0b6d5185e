"""`ovdu entanglement`."""

from typing import Annotated

from typer import Context, Option

import ovdu
from ovdu.cli import options
from ovdu.cli.console import print_json, print_table, reporting, say
from ovdu.config import EntanglementSettings


def entanglement(
    context: Context,
    data: options.Data = None,
    forget: options.Forget = None,
    model: options.ModelOption = None,
    out: Annotated[str | None, Option(metavar="DIR", help="A folder for the plots and the JSON.")] = None,
    pictures: Annotated[int | None, options.setting(EntanglementSettings, "pictures")] = None,
    rank: Annotated[int | None, options.setting(EntanglementSettings, "rank")] = None,
    centre: Annotated[bool, options.setting(EntanglementSettings, "centre")] = False,
    seed: options.Seed = None,
    domains: options.Domains = None,
    layout: options.Layout = None,
    columns: options.Columns = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Measure how far the forget and retain domains share their subspaces, layer by layer."""
    with reporting():
        result = ovdu.entanglement(**options.typed(context))
    if as_json:
        print_json(result)
        return
    say(f"Overlap of {', '.join(result.settings.forget)} with the rest, from 0 (orthogonal) to 1 (the same):")
    rows = []
    for layer in result.layers:
        cosines = layer.mean_cosine, layer.shuffled_mean_cosine, layer.vector_similarity[0][0]
        rows.append((layer.layer, *(f"{cosine:.2f}" for cosine in cosines)))
    print_table(("Layer", "Mean cosine", "Domains shuffled", "Top vectors"), rows)
    if out:
        say(f"Plots and figures: {out}")
