"""The files of a sweep's report: HTML, Markdown, LaTeX, CSV and PNG. In each, a user's names stay text."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

from tabulate import LATEX_ESCAPE_RULES, SEPARATING_LINE, tabulate

from ovdu.report.means import BASE_MODEL, JobResult, Published, means
from ovdu.report.plots import sweep_plots
from ovdu.report.tables import LEGEND, Cell, Layout, Table, lay_out, sweep_tables
from ovdu.report.templating import markdown_text, render

_SYMBOLS = {"±": "pm", "↓": "downarrow", "↑": "uparrow", "†": "dagger"}
_GREEK = {"α": "alpha", "β": "beta", "γ": "gamma", "λ": "lambda", "ρ": "rho", "τ": "tau"}
_LATEX = {
    **LATEX_ESCAPE_RULES,
    **{char: f"{{{char}}}" for char in "[]*`"},  # at the start of a row, these are read as arguments of \\
    **{char: f"$\\{name}$" for char, name in (_SYMBOLS | _GREEK).items()},
    '"': r"\textquotedbl{}",
    "–": "--",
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
    """The caller escapes the text, because tabulate would also escape the markup of bold figures."""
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
    """A whole document. Each `tabular` needs only booktabs, so that it can be pasted into a paper."""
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
    """One row for each mean. Its standard deviation and printed figure have columns of their own."""
    has_printed, rows = any(mean.printed for mean in table.means), []
    for mean in table.means:
        row = mean.place._asdict() | {"seeds": mean.seeds, "planned_seeds": mean.planned_seeds}
        for key, *_ in table.metrics:
            row[key], row[f"{key}_sd"] = mean.figures.get(key, (None, None))
            row |= {f"{key}_printed": mean.printed.get(key)} if has_printed else {}
        rows.append(row)
    return _csv(rows)


def jobs_csv(outcomes: Sequence[JobResult]) -> str:
    return _csv(
        [
            {
                **labels._asdict(),
                "forget": "+".join(labels.forget),
                "finished": int(bool(figures)),
                **(figures or {}),
            }
            for labels, figures in outcomes
            if labels.variant != BASE_MODEL
        ]
    )


def _csv(rows: Sequence[Mapping[str, object]]) -> str:
    def cell(key: str, value: object) -> object:
        if key in ("data", "model", "variant", "forget") and _NOT_TEXT.match(str(value)):
            return f"'{value}"  # or a spreadsheet would read =1+1 as a formula, and 1-2 as a date
        return round(value, 4) if isinstance(value, float) else value

    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: cell(key, value) for key, value in row.items()} for row in rows)
    return "\ufeff" + text.getvalue()  # Excel misreads UTF-8 without a byte-order mark


def report_files(
    title: str,
    outcomes: Sequence[JobResult],
    published: Published,
    warnings: Sequence[str],
    label_free: Collection[str] = (),
) -> dict[str, str | bytes]:
    """The content of each file, by its name."""
    tables = sweep_tables(outcomes, published)
    layouts = [lay_out(table, label_free) for table in tables]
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
