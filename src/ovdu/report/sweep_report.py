"""Every file of a sweep's report, from plain results."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence

from tabulate import SEPARATING_LINE, tabulate

from ovdu.report.means import BASE_MODEL, Labels, Outcome, Place, Published, means
from ovdu.report.plots import sweep_plots
from ovdu.report.tables import LEGEND, Cell, Layout, Table, lay_out, sweep_tables
from ovdu.report.templating import markdown_text, render

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*`"},  # or a row's first would be an argument of the last row's \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    '"': r"\textquotedbl{}",
    "–": "--",
    "±": r"$\pm$",
    "↓": r"$\downarrow$",
    "↑": r"$\uparrow$",
    **{
        char: f"$\\{name}$"
        for char, name in zip("αβγλρτ", ("alpha", "beta", "gamma", "lambda", "rho", "tau"), strict=True)
    },
}
_LATEX_START = r"""\documentclass{article}
\usepackage[margin=15mm]{geometry}
\usepackage[T1]{fontenc}
\usepackage{booktabs,graphicx}
\newsavebox{\tablebox}
\newcommand{\fitted}{\ifdim\wd\tablebox>\linewidth\resizebox{\linewidth}{!}{\usebox{\tablebox}}\else\usebox{\tablebox}\fi}
\setlength{\parindent}{0pt}
\begin{document}"""
_ROWS_A_PAGE = 45
_NOT_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d+$", re.IGNORECASE
)


def _tabulated(layout: Layout, titles: Sequence[str], rows: Iterable[Sequence[str]], form: str) -> str:
    """The text must be escaped already, since figures bring markup of their own."""
    sides = ["left" if place < len(layout.label_titles) else "right" for place in range(len(titles))]
    return tabulate(rows, titles, form, disable_numparse=True, colalign=sides)


def markdown(title: str, layouts: Iterable[Layout]) -> str:
    lines = [f"# {markdown_text(title)}", "", LEGEND]
    for layout in layouts:
        titles = [
            f"{group}: " * bool(group and not place) + title
            for group in layout.groups
            for place, title in enumerate(layout.columns)
        ]
        rows = [[*map(markdown_text, row.labels), *map(_markdown_cell, row.cells)] for row in layout.rows]
        lines += ["", f"## {layout.title}", ""]
        lines += [f"For {markdown_text(layout.fixed)}.", ""] if layout.fixed else []
        lines.append(
            _tabulated(layout, list(map(markdown_text, (*layout.label_titles, *titles))), rows, "pipe")
        )
    return "\n".join(lines) + "\n"


def _markdown_cell(cell: Cell) -> str:
    return (f"**{cell.text}**" if cell.is_best else cell.text) + (f" ± {cell.spread}" if cell.spread else "")


def latex(title: str, layouts: Iterable[Layout]) -> str:
    """A whole document. Each `tabular` in it needs only booktabs."""
    lines = [_LATEX_START, f"\\section*{{{latex_text(title)}}}", latex_text(LEGEND)]
    for layout in layouts:
        lines += ["", f"\\subsection*{{{latex_text(layout.title)}}}"]
        lines += [f"For {latex_text(layout.fixed)}.\\par\\nopagebreak\\smallskip"] if layout.fixed else []
        for start in range(0, len(layout.rows), _ROWS_A_PAGE):
            lines += ["\\sbox{\\tablebox}{%", _tabular(layout, start) + "%", "}\\fitted\\par\\medskip"]
    return "\n".join([*lines, "\\end{document}\n"])


def _tabular(layout: Layout, start: int) -> str:
    rows: list[Sequence[str]] = []
    for row in layout.rows[start : start + _ROWS_A_PAGE]:
        rows += [SEPARATING_LINE] if rows and row.starts_block else []
        rows.append([*map(latex_text, row.labels), *map(_latex_cell, row.cells)])
    titles = [*layout.label_titles, *layout.columns * len(layout.groups)]
    # tabulate's booktabs format would escape the markup, and it has no titles that span columns.
    begin, _, *body, _, end = _tabulated(
        layout, list(map(latex_text, titles)), rows, "latex_raw"
    ).splitlines()
    spans = [f"\\multicolumn{{{len(layout.columns)}}}{{c}}{{{latex_text(name)}}}" for name in layout.groups]
    above = ["& " * len(layout.label_titles) + " & ".join(spans) + r" \\"] if any(layout.groups) else []
    return "\n".join([begin, r"\toprule", *above, *body, r"\bottomrule", end]).replace(r"\hline", r"\midrule")


def _latex_cell(cell: Cell) -> str:
    text = f"\\textbf{{{cell.text}}}" if cell.is_best else latex_text(cell.text)
    return text + (f"{{\\scriptsize\\,$\\pm$\\,{cell.spread}}}" if cell.spread else "")


def latex_text(text: str) -> str:
    """A character that pdfLaTeX has no glyph for is given by its code point."""

    def escape(char: str) -> str:
        is_known = " " <= char <= "~" or "À" <= char <= "ÿ"
        return _LATEX.get(char) or (char if is_known else f"(U+{ord(char):04X})")

    return "".join(map(escape, " ".join(unicodedata.normalize("NFC", text).split())))


def table_csv(table: Table) -> str:
    """One row for each mean, with the numbers in columns of their own."""
    parts = ["", "_sd", *(["_printed"] if any(mean.printed for mean in table.means) else [])]
    rows: list[Sequence[object]] = [
        [
            *Place._fields,
            "seeds",
            "planned_seeds",
            *(metric.key + part for metric in table.metrics for part in parts),
        ]
    ]
    for mean in table.means:
        row: list[object] = [*_names(mean.place._asdict()), mean.seeds, mean.planned_seeds]
        for metric in table.metrics:
            row += (*mean.figures.get(metric.key, (None, None)), mean.printed.get(metric.key))[: len(parts)]
        rows.append(row)
    return _csv(rows)


def jobs_csv(outcomes: Sequence[Outcome]) -> str:
    jobs = [outcome for outcome in outcomes if outcome.labels.variant != BASE_MODEL]
    keys = list(dict.fromkeys(key for _, figures in jobs for key in figures or ()))
    rows: list[Sequence[object]] = [[*Labels._fields, "finished", *keys]]
    for labels, figures in jobs:
        names = _names(labels._asdict() | {"forget": "+".join(labels.forget)})
        rows.append([*names, int(figures is not None), *map((figures or {}).get, keys)])
    return _csv(rows)


def _names(labels: dict[str, object]) -> list[object]:
    """A leading `'` stops a spreadsheet from reading `=1+1` as a formula, or `1-2` as a date."""
    return [
        f"'{value}"
        if axis in ("data", "model", "variant", "forget") and _NOT_TEXT.match(str(value))
        else value
        for axis, value in labels.items()
    ]


def _csv(rows: Iterable[Sequence[object]]) -> str:
    """With a byte-order mark, without which Excel misreads UTF-8."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [round(cell, 4) if isinstance(cell, float) else cell for cell in row] for row in rows
    )
    return "\ufeff" + text.getvalue()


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
