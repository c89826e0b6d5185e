"""Draw the training curves of a sweep's jobs, and print them as a CSV table.

Run `python -m benchmarks.curves SWEEP PLOT.png > table.csv`.
"""

import csv
import sys
from pathlib import Path

import numpy as np

import ovdu
from ovdu.report.drawing import drawing
from ovdu.sweeps.folder import JOBS, read_manifest

POINTS = 20


def main() -> None:
    sweep = Path(sys.argv[1])
    curves = {
        entry.labels.variant: {
            term: [part.mean() for part in np.array_split(values, POINTS)]
            for term, values in ovdu.open_run(sweep / JOBS / entry.name).diagnostics["curves"].items()
            if term != "total"
        }
        for entry in read_manifest(sweep).jobs
    }
    terms = list(next(iter(curves.values())))
    done = [100 * (point + 1) // POINTS for point in range(POINTS)]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["variant", "percent_of_steps", *terms])
    with drawing(10, 2.8) as figure:
        plots = figure.subplots(1, len(terms))
        for variant, own in curves.items():
            writer.writerows(
                [variant, *row] for row in zip(done, *np.round(list(own.values()), 3), strict=True)
            )
            for plot, term in zip(plots, terms, strict=True):
                plot.plot(done, own[term], label=variant)
                plot.set(title=term, xlabel="% of the steps")
        figure.legend(*plots[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(curves))
        figure.savefig(sys.argv[2], dpi=110)


if __name__ == "__main__":
    main()
