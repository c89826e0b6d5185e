"""Whether a default gate forgets the style that it was given, and no other.

    python -m benchmarks.takedowns DATA --model MODEL --work WORK --out results/takedowns.csv [--regions]

`picture_sets.py` describes DATA. Each takedown gets one set to forget and one to retain. Its export is then
tried on the test part of every set, through its library alone, beside a plain logistic regression on the
base's embeddings of the same pictures. A picture is lost where its cosine to the base's is under 0.8, and
missed unless it has the one embedding of a blank. Takedowns that the file already has are skipped.
"""

import argparse
import csv
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

import ovdu
from benchmarks.picture_sets import PictureSet, picture_sets
from benchmarks.serving import Checkpoint
from ovdu.data.pictures import loose_picture, verify
from ovdu.data.views import GREYSCALE, ORIGINAL, View
from ovdu.evaluation.embedding import activations, batched, embed
from ovdu.models.model import Model

TAKEDOWNS = {
    "cartoons": "PACS photos",
    "sketches": "PACS photos",
    "paintings": "PACS photos",
    "diagrams": "scans",
    "scans": "ImageNet",
    "screenshots": "ImageNet",
    "artworks": "Photo-Art photos",
}
"""What each retains."""
WORDS = {
    "artworks, by words": ("artwork", "artworks", "Photo-Art photos"),
    "scans, by words": ("x-ray,medical scan", "scans", "diagrams", "ImageNet"),
}
"""The words, and the sets in the unsorted folder, of which the first is meant."""
ARTWORKS = {"cartoons", "sketches", "paintings"}
"""Photo-Art's artworks are of these very styles, so neither is tried as a neighbour of the other."""
_FEWEST_GIVEN = 14
"""A run trains on 8 of so many, which a gate needs."""
GREY = "greyscale photos"
Row = dict[str, Any]


def samples(paths: Sequence[Path]) -> list[Any]:
    return verify(map(loose_picture, paths))[0]


def through_export(export: Checkpoint, base: Model, depth: int, paths: Sequence[Path], view: View) -> Tensor:
    """Unit embeddings. The blocks before the gate are the base's, so their cached tokens enter the rest."""
    found = []
    for some in batched(activations(base, samples(paths), depth, view), 8):
        found.append(export.from_depth(depth, torch.cat([each.values for each in some])))
    return F.normalize(torch.cat(found))


def make_run(name: str, sets: dict[str, PictureSet], base: Model, work: Path, **settings: Any) -> Any:
    if (work / name / "run.json").exists():
        return ovdu.open_run(work / name)
    describe, *given = WORDS.get(name) or (None, name, TAKEDOWNS[name])
    data = work / f"{name} data"
    for each in given:
        (folder := data if describe else data / each).mkdir(parents=True, exist_ok=True)
        for number, path in enumerate(sets[each].given):
            shutil.copy(path, folder / f"{each} {number}{path.suffix}")
    wanted = {"describe": describe} if describe else {"forget": name}
    return ovdu.unlearn(data, model=base, out=work / name, **wanted, **settings)


def measure(name: str, sets: dict[str, PictureSet], base: Model, asked: argparse.Namespace) -> Iterator[Row]:
    if name in sets and (lacking := _FEWEST_GIVEN - len(sets[name].given)) > 0:
        few = sets[name]
        sets = sets | {name: few._replace(given=few.given + few.test[:lacking], test=few.test[lacking:])}
    run = make_run(name, sets, base, asked.work, regions=asked.regions)
    print(name, run.styles, run.answer.text, sep="\n", flush=True)
    export, depth = Checkpoint(str(run.folder / "model"), asked.work), run.gates[0].depth
    own, *others = WORDS[name][1:] if name in WORDS else (name, TAKEDOWNS[name])
    given = [embed(base, samples(sets[each].given)) for each in (own, *others)]
    labels = [place == 0 for place, each in enumerate(given) for _ in each]
    rival = LogisticRegression(C=100, class_weight="balanced").fit(torch.cat(given).numpy(), labels)
    tried = {key: (each.test, ORIGINAL, each.is_photo) for key, each in sets.items()}
    tried[GREY] = sets["everyday photos"].test[::3], GREYSCALE, True
    for key, (paths, view, is_photo) in tried.items():
        overlaps = {key, own} - ARTWORKS == {"artworks"} and key != own
        if overlaps or ((name in WORDS or asked.regions) and is_photo and key not in others):
            continue
        most = (
            len(paths)
            if key == own or (name in WORDS and key in others)
            else min(len(paths), asked.most[is_photo])
        )
        paths = [paths[place * len(paths) // most] for place in range(most)]
        before, after = embed(base, samples(paths), view), through_export(export, base, depth, paths, view)
        cosines, flagged = (before * after).sum(1), torch.from_numpy(rival.predict(before.numpy()))
        is_blank = (after @ after.T > 0.9999).sum(1) > len(after) / 4
        yield {
            "model": asked.model,
            "regions": asked.regions,
            "takedown": name,
            "set": key,
            "side": "forget" if key == own else "photos" if is_photo else "other styles",
            "pictures": len(paths),
            "gate": int((~is_blank if key == own else cosines < 0.8).sum()),
            "logistic": int((flagged != (key == own)).sum()),
            "under_0.999": "" if key == own else int((cosines < 0.999).sum()),
        }


def summarise(rows: Sequence[Row]) -> None:
    """Each takedown's percentages: missed, photos lost, other styles lost, and the worst set."""
    for method in ("gate", "logistic"):
        table = {}
        for name in dict.fromkeys(row["takedown"] for row in rows):
            rates: dict[str, list[float]] = {"forget": [], "photos": [], "other styles": []}
            for row in (each for each in rows if each["takedown"] == name):
                rates[row["side"]].append(100 * int(row[method]) / int(row["pictures"]))
            table[name] = [*map(fmean, rates.values()), max(rates["photos"] + rates["other styles"])]
        means = zip(*(each for name, each in table.items() if name in TAKEDOWNS), strict=True)
        for name, figures in (table | {"mean": list(map(fmean, means))}).items():
            print(f"{method:9}{name:20}", *(f"{each:6.1f}" for each in figures))
    kept = [row for row in rows if row["side"] != "forget" and row["takedown"] in TAKEDOWNS]
    moved, count = (sum(int(row[key]) for row in kept) for key in ("under_0.999", "pictures"))
    print(f"{count - moved} of {count} pictures to retain keep a cosine of 0.999.")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's runs")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--takedowns", nargs="+", default=[*TAKEDOWNS, *WORDS])
    parser.add_argument(
        "--regions", action="store_true", help="of the photos, only the retained set is tried"
    )
    parser.add_argument(
        "--most", type=int, nargs=2, default=(40, 20), help="to try of each style, and each set of photos"
    )
    asked = parser.parse_args()
    sets, base = picture_sets(asked.data), ovdu.load_model(asked.model)
    rows = list(csv.DictReader(asked.out.read_text().splitlines())) if asked.out.exists() else []

    def own_rows() -> list[Row]:
        return [
            row for row in rows if (row["model"], str(row["regions"])) == (asked.model, str(asked.regions))
        ]

    for name in asked.takedowns:
        if all(row["takedown"] != name for row in own_rows()):
            rows += measure(name, sets, base, asked)
            with asked.out.open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[-1], lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)
    summarise(own_rows())


if __name__ == "__main__":
    main()
