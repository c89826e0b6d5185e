"""Audit every job of a sweep, and print a CSV table of the figures that the manual quotes.

Run `python benchmarks/audits.py SWEEP > table.csv`. A job that has an audit is not audited again.
"""

import csv
import sys
from pathlib import Path
from typing import Any

import torch

import ovdu
from ovdu.evaluation.audit.results import best_of
from ovdu.evaluation.embedding import activations
from ovdu.evaluation.metrics import cosines
from ovdu.runs.evidence import read_audit
from ovdu.runs.run import load_split

TOKEN_PICTURES = 21


@torch.no_grad()
def token_cosine(run: ovdu.Run, base: Any) -> float:
    """Over some retained test pictures, the median of each one's median over its tokens."""
    models = run.base(base), run.model(base)
    retained = [sample for sample in load_split(run).test if sample.domain not in run.split.forget]
    some, depth = retained[:: max(1, len(retained) // TOKEN_PICTURES)], base.readout.depth(base.tower)
    before, after = (
        [
            each.readout.consumed(each.tower, each.weights, tokens).values
            for tokens in activations(each, some, depth, keep=False)
        ]
        for each in models
    )
    return float(cosines(torch.cat(before), torch.cat(after)).median(1).values.median())


def row(run: ovdu.Run, base: Any) -> dict[str, Any]:
    audit = read_audit(run.folder) or ovdu.audit_model(run, base=base)

    def edited(check: str, key: str | None = None) -> float:
        measures = audit.checks[check].measures
        return (measures[key] if key else best_of(list(measures.values()))).pooled.edited.value

    figures = {
        "forget_accuracy": run.after.forget_accuracy,
        "forget_accuracy_unseen": run.after.unseen.forget_accuracy,
        "retain_accuracy": run.after.retain_accuracy,
        "retain_change": run.after.retain_accuracy - run.before.retain_accuracy,
        "hm": run.after.hm,
        "misses": run.drift.misses,
        "false_alarms": run.drift.false_alarms,
        "false_alarms_upper_bound": run.drift.false_alarms_upper_bound,
        "confident_wrong": edited("confidence", "confident-wrong"),
        "best_base_probe": max(each.pooled.base.value for each in audit.checks["probes"].measures.values()),
        "best_probe": edited("probes"),
        "best_token_probe": edited("tokens"),
        "top_10_by_cosine": edited("search", "cosine"),
        "top_10_by_inner_product": edited("search", "inner-product"),
        "embedding_cosine": run.drift.retain_median_cosine,
        "token_cosine": token_cosine(run, base),
    }
    names = {"method": run.settings.method}
    names |= {"forget": "+".join(run.split.forget), "seed": run.settings.seed}
    verdicts = {"verdict": audit.verdict, "token_verdict": audit.token_verdict}
    return names | {key: round(value, 4) for key, value in figures.items()} | verdicts


def main() -> None:
    runs = [ovdu.open_run(file.parent) for file in sorted(Path(sys.argv[1]).glob("jobs/*/run.json"))]
    bases = {name: ovdu.load_model(name) for name in {run.base.name for run in runs}}
    rows = [row(run, bases[run.base.name]) for run in runs]
    writer = csv.DictWriter(sys.stdout, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


if __name__ == "__main__":
    main()
