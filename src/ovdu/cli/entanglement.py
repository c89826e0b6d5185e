"""`ovdu entanglement`."""

from typing import Annotated

from typer import Option

import ovdu
from ovdu.cli import options
from ovdu.cli.console import print_json, print_table, reporting, say


def entanglement(
    data: options.Data = None,
    forget: options.Forget = None,
    model: options.ModelOption = None,
    out: Annotated[str | None, Option(metavar="DIR", help="A folder for the plots and the JSON.")] = None,
    pictures: Annotated[int | None, Option(help="The most to read of each domain. Default: 64.")] = None,
    rank: Annotated[int | None, Option(help="Singular vectors that span a subspace. Default: 10.")] = None,
    centre: Annotated[bool, Option("--centre", help="Subtract each side's mean first.")] = False,
    seed: options.Seed = None,
    domain: options.Domains = None,
    layout: options.Layout = None,
    column: options.Columns = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Measure how far the forget and retain domains share their subspaces, layer by layer."""
    with reporting():
        result = ovdu.entanglement(
            **options.data_options(data, domain, layout, None, column),
            **options.given(model=model, pictures=pictures, rank=rank, seed=seed),
            forget=options.names(forget) or (),
            centre=centre,
            out=out,
            device=device,
        )
    if as_json:
        print_json(result.model_dump(mode="json"))
        return
    say(f"Overlap of {', '.join(result.settings.forget)} with the rest, from 0 (orthogonal) to 1 (the same):")
    rows = []
    for layer in result.layers:
        cosines = layer.mean_cosine, layer.shuffled_mean_cosine, layer.vector_similarity[0][0]
        rows.append((layer.layer, *(f"{cosine:.2f}" for cosine in cosines)))
    print_table(("Layer", "Mean cosine", "Domains shuffled", "Top vectors"), rows)
    if out:
        say(f"Plots and figures: {out}")
