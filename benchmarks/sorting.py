"""How words alone sort DATA/<domain>/<class>/, on the second half of its classes. The first was for tuning.

python -m benchmarks.sorting data/photoart art artwork cartoon illustration,painting,cartoon
"""

import argparse
from pathlib import Path

import ovdu
from ovdu.config import DEFAULT_MODEL
from ovdu.data.pictures import loose_picture, verify
from ovdu.domain.piles import FORGET
from ovdu.domain.sorter import sort_heap
from ovdu.domain.words import Words


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("forget", help="The domain that the words should find.")
    parser.add_argument("describe", nargs="+", help="Each is one sort.")
    parser.add_argument("--per-cell", type=int, default=4)
    asked = parser.parse_args()
    classes = sorted({cell.name for cell in asked.data.glob("*/*")})
    cells = (cell for cell in sorted(asked.data.glob("*/*")) if cell.name in classes[len(classes) // 2 :])
    files = [file for cell in cells for file in sorted(cell.iterdir())[: asked.per_cell]]
    samples = [each.unsorted() for each in verify(map(loose_picture, files))[0]]
    model = ovdu.load_model(DEFAULT_MODEL)
    for describe in asked.describe:
        wrong: dict[bool, list[bool]] = {True: [], False: []}
        for sample, place in sort_heap(model, samples, Words.parse({"describe": describe})).places.items():
            should_go = Path(sample.name).parts[-3] == asked.forget
            wrong[should_go].append((place.pile == FORGET) != should_go)
        missed, lost = (f"{sum(side)} of {len(side)}" for side in wrong.values())
        print(f"{describe}: missed {missed}, lost {lost}")


if __name__ == "__main__":
    main()
