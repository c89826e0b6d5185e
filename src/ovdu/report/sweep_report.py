"""Every file of a sweep's report, from plain results."""

from collections.abc import Sequence

from ovdu.report.means import means
from ovdu.report.results import BASE_MODEL, Outcome, Published
from ovdu.report.sweep_plots import sweep_plots
from ovdu.report.table_formats import jobs_csv, latex, markdown, table_csv
from ovdu.report.table_layout import LEGEND, lay_out
from ovdu.report.tables import sweep_tables
from ovdu.report.templating import render


def report_files(
    title: str, outcomes: Sequence[Outcome], published: Published, warnings: Sequence[str]
) -> dict[str, str | bytes]:
    """The content of each file, by its name."""
    tables = sweep_tables(outcomes, published)
    layouts = list(map(lay_out, tables))
    plots = list(sweep_plots(means(outcomes, published, over_forget=True)))
    jobs = [figures for labels, figures in outcomes if labels.variant != BASE_MODEL]
    page = render(
        "sweep.html",
        title=title,
        jobs=len(jobs),
        finished=sum(figures is not None for figures in jobs),
        warnings=warnings,
        legend=LEGEND,
        plots=plots,
        layouts=layouts,
    )
    return {
        "jobs.csv": jobs_csv(outcomes),
        "report.html": page,
        "tables.md": markdown(title, layouts),
        "tables.tex": latex(title, layouts),
        **{f"{table.name}.csv": table_csv(table) for table in tables},
        **{f"{plot.name}.png": plot.png for plot in plots},
    }
