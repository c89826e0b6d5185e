import csv
import io
import re
import shutil
import subprocess
from statistics import stdev

import pytest

from ovdu.report.means import BASE_MODEL, JobResult, Labels, means
from ovdu.report.sweep_report import jobs_csv, latex, latex_text, report_files
from ovdu.report.tables import lay_out, sweep_tables


def hm(f, r):
    return 2 * (100 - f) * r / (100 - f + r)


def job(f=None, r=90, variant="A", forget="ink", seed=0, seen="0.5"):
    figures = None if f is None else {"forget_accuracy": f, "retain_accuracy": r, "hm": hm(f, r)}
    return JobResult(Labels("data", "model", variant, tuple(forget.split("+")), seen, "8", seed), figures)


def summary(outcomes, published=None):
    return lay_out(sweep_tables(outcomes, published or {})[0])


def test_means_go_over_forget_sets_and_the_spread_over_seeds():
    outcomes = [
        job(10, 90),
        job(70, 50, forget="neon"),
        job(20, 80, seed=1),
        job(40, 40, forget="neon", seed=1),
    ]
    (mean,) = means(outcomes, {}, over_forget=True)
    assert mean.figures["forget_accuracy"] == pytest.approx((35, stdev([40, 30])))
    assert mean.figures["hm"] == pytest.approx((hm(35, 65), stdev([hm(40, 70), hm(30, 60)])))


def test_a_seed_that_lacks_a_forget_set_is_left_out_and_marked():
    outcomes = [job(10), job(70, forget="neon"), job(0, seed=1), job(forget="neon", seed=1), job(variant="B")]
    first, second = summary(outcomes).rows
    assert [cell.text for cell in first.cells] == ["40.00", "90.00", "72.00", "1/2"]
    assert [cell.text for cell in second.cells] == ["–", "–", "–", "0/1"]


def test_the_best_edit_is_bold_but_never_the_base_model_or_a_printed_figure():
    outcomes = [job(99, 99, BASE_MODEL), job(10, 80), job(20, 90, "B"), job(10, 70, "C")]
    published = {outcomes[1].labels: {"hm": 99.125}}
    rows = summary(outcomes, published).rows
    assert [(row.labels[-1], [cell.is_best for cell in row.cells[:3]]) for row in rows] == [
        (BASE_MODEL, [False, False, False]),
        ("A", [True, False, True]),
        ("A (printed)", [False, False, False]),
        ("B", [False, True, True]),
        ("C", [True, False, False]),
    ]
    assert rows[2].cells[2].text == "99.125"


def test_only_the_methods_that_need_no_class_labels_are_marked():
    layout = lay_out(sweep_tables([job(99, 99, BASE_MODEL), job(10), job(20, variant="B")], {})[0], {"B"})
    assert [row.labels[-1] for row in layout.rows] == [BASE_MODEL, "A", "B †"]
    assert r"B $\dagger$" in latex("", [layout])


def test_means_over_different_forget_sets_are_not_compared():
    outcomes = [job(10, forget=name) for name in ("ink", "neon", "sand", "ink+neon", "ink+sand")]
    outcomes += [job(5, variant="B", forget=name) for name in ("ink", "neon")]
    rows = summary(outcomes).rows
    assert [row.labels[0] for row in rows] == ["mean of 3 domains", "mean of 2 pairs", "mean of ink, neon"]
    assert not any(cell.is_best for row in rows for cell in row.cells)


def test_a_printed_mean_stands_only_beside_the_mean_of_its_own_forget_sets():
    outcomes = [job(10, forget=name) for name in ("ink", "neon", "ink+neon", "ink+sand")]
    published = {outcomes[0].labels._replace(forget=("",)): {"hm": 50}}
    assert [mean.printed for mean in means(outcomes, published, over_forget=True)] == [{"hm": 50}, {}]


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", "\t=x", "007", "1-2", "TRUE", "Sep-2"])
def test_names_stay_text_in_a_spreadsheet(name):
    (row,) = csv.DictReader(io.StringIO(jobs_csv([job(10, variant=name, forget=name.replace("+", "-"))])))
    assert (row["variant"], row["forget"][0], row["shots"], row["forget_accuracy"]) == (
        f"'{name}",
        "'",
        "8",
        "10",
    )


def test_names_stay_text_in_latex():
    assert latex_text("[a]_b & 5% \\input{x}\né λ 猫") == (
        r"{[}a{]}\_b \& 5\% \textbackslash{}input\{x\} é $\lambda$ (U+732B)"
    )


def test_latex_has_booktabs_rules_between_blocks_and_titles_over_groups():
    outcomes = [job(10, forget=name, seen=seen) for name in ("ink", "ink+neon") for seen in ("0.5", "1")]
    text = latex("", [summary([*outcomes, job(20, variant="\\hline")])])
    rules = ["toprule", "midrule", "midrule", "bottomrule"]
    assert re.findall(r"\\(\w+rule|hline)", text) == rules
    assert r"& & \multicolumn{4}{c}{Seen fraction 0.5} & \multicolumn{4}{c}{Seen fraction 1} \\" in text
    assert r"\textbf{10.00}" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdfLaTeX with booktabs")
def test_the_latex_compiles_whatever_the_names_and_however_long_the_table(tmp_path):
    names = [f"{chr(code)}x{chr(code)}" for code in (*range(33, 256), *map(ord, "λ–猫"))]
    outcomes = [job(10, variant=name, seen=seen) for name in names for seen in ("0.5", "1")]
    (tmp_path / "tables.tex").write_text(latex("50% & $_", [summary(outcomes)]), encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "tables.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False).stdout
    assert b"Output written on tables.pdf" in log
    assert b"Overfull" not in log


def test_names_stay_text_in_the_page_its_plots_and_markdown():
    name = "<script>|$\\x$"
    outcomes = [job(10, variant=name, seen=seen) for seen in ("1", "0.25")]
    files = report_files(name, outcomes, {}, [name])
    assert "<script>" not in files["report.html"]
    assert "<svg" in files["report.html"]
    assert files["seen-fraction-1.png"].startswith(b"\x89PNG")
    header, _, row = (line for line in files["tables.md"].splitlines() if line.startswith("|"))
    assert header.index("fraction 0.25") < header.index("fraction 1")
    assert row.replace("\\|", "").count("|") == header.count("|")
