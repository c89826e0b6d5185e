"""What pins do to other pictures, where each of them opposes the gate's classifier.

    python -m benchmarks.pins DATA WORK/paintings

The run is that of `takedowns.py`. It gets 20 photos to forget and 20 paintings to keep.
"""

import argparse
from pathlib import Path

import torch

import ovdu
from benchmarks.picture_sets import picture_sets
from benchmarks.takedowns import samples
from ovdu.evaluation.outcomes import Outcomes
from ovdu.methods.gate.amending import pinned
from ovdu.methods.gate.ledger import ledger_of


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run")
    asked = parser.parse_args()
    sets, (base, before) = picture_sets(asked.data), ovdu.open_run(asked.run).base_and_model(None, None)
    photos, paintings = sets["PACS photos"], sets["paintings"]
    pins = samples(photos.given[::4]), samples(paintings.given[::4])
    after = pinned(base, ledger_of(before), "paintings", *pins)
    print(f"All {sum(map(len, pins))} pins hold.")
    test = samples([*paintings.test, *photos.test])
    is_forget = torch.arange(len(test)) < len(paintings.test)
    wrong = [int(Outcomes.of(base, each, test).wrong(is_forget).sum()) for each in (before, after)]
    print(f"Of {len(test)} test pictures, the wrong ones go from {wrong[0]} to {wrong[1]}.")


if __name__ == "__main__":
    main()
