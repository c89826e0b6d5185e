"""Takedowns by words, in a row, and amended, each judged by true labels on classes that it was not given.

Run `python benchmarks/takedowns.py words DATA --forget art --describe artwork`, or `row DATA --forget a,b,c`.
`DATA` holds <domain>/<class>/ folders. Every second class is given, and the others are held out.
"""

import argparse
import csv
import hashlib
import shutil
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import ovdu
from ovdu.config import DEFAULT_MODEL
from ovdu.data.pictures import require_readable
from ovdu.scoring.embedding import embed_with_each
from ovdu.scoring.metrics import FORGOTTEN_BELOW, cosines, upper_bound


def domain_of(path: Path) -> str:
    return path.parts[-3]


def halves(data: Path, per_cell: int) -> list[list[Path]]:
    classes = sorted({cell.name for cell in data.glob("*/*")})
    given, held_out = (
        [sorted(cell.iterdir()) for cell in sorted(data.glob("*/*")) if cell.name in classes[start::2]]
        for start in (0, 1)
    )
    return [
        [path for cell in given for path in cell],
        [path for cell in held_out for path in cell[:per_cell]],
    ]


def heap_of(paths: Sequence[Path], folder: Path) -> dict[str, Path]:
    folder.mkdir(parents=True)
    named = {hashlib.sha256(path.read_bytes()).hexdigest()[:16] + path.suffix: path for path in paths}
    for name, path in named.items():
        shutil.copyfile(path, folder / name)
    return named


def errors(title: str, gone: dict[Path, bool], forget: Collection[str], retain: Collection[str]) -> None:
    def share(domains: Collection[str], wanted: bool) -> str:
        wrong = [is_gone != wanted for path, is_gone in gone.items() if domain_of(path) in domains]
        count, total = sum(wrong), len(wrong)
        return f"{100 * count / total:.1f}% (at most {upper_bound(count, total):.1f}%) of {total}"

    misses = ", ".join(f"{share([domain], True)} {domain}" for domain in forget)
    print(f"{title}: misses {misses}; false alarms {share(retain, False)}", flush=True)


def judge(
    title: str,
    base: object,
    run: ovdu.Run,
    paths: list[Path],
    forget: Collection[str],
    retain: Collection[str],
) -> None:
    paths = [path for path in paths if domain_of(path) in (*forget, *retain)]
    kept = cosines(*embed_with_each([base, ovdu.load_model(run)], list(require_readable(paths))))
    retained = kept[[domain_of(path) in retain for path in paths]].median()
    errors(
        f"{title} (retained cosine {retained:.4f})",
        dict(zip(paths, (kept < FORGOTTEN_BELOW).tolist(), strict=True)),
        forget,
        retain,
    )


def by_words(asked: argparse.Namespace, root: Path, given: list[Path], held_out: list[Path]) -> None:
    base, retain = ovdu.load_model(asked.model), {domain_of(path) for path in given} - {asked.forget}
    for half, paths in (("given", given), ("held-out", held_out)):
        named = heap_of(paths, root / half)
        manifest = ovdu.sort(
            root / half, describe=asked.describe, model=base, out=root / f"{half} sorted"
        ).manifest
        rows = csv.DictReader(manifest.read_text().splitlines())
        errors(
            f"sort, {half} classes",
            {named[Path(row["path"]).name]: row["domain"] == "forget" for row in rows},
            [asked.forget],
            retain,
        )
    for site in asked.sites:
        started = time.perf_counter()
        run = ovdu.unlearn(root / "given", describe=asked.describe, model=base, site=site, out=root / site)
        print(
            f"site={site}: {time.perf_counter() - started:.0f} s, {len(run.coverage.wrong_side)} wrong sides"
        )
        judge(f"site={site}", base, run, held_out, [asked.forget], retain)
        if asked.pins:
            amended(asked, root, base, run, held_out, retain)


def amended(
    asked: argparse.Namespace, root: Path, base: object, run: ovdu.Run, held_out: list[Path], retain: set[str]
) -> None:
    """The pins are the pictures that the gate got wrong in every second place, and then any others."""
    offered, rest = held_out[::2], held_out[1::2]
    kept = cosines(*embed_with_each([base, ovdu.load_model(run)], list(require_readable(offered)))).tolist()
    gone = {path: cosine < FORGOTTEN_BELOW for path, cosine in zip(offered, kept, strict=True)}
    forget, keep = (
        sorted(
            (path for path in offered if (domain_of(path) == asked.forget) == side),
            key=lambda path: gone[path] == side,
        )[: asked.pins]
        for side in (True, False)
    )
    started = time.perf_counter()
    pinned = ovdu.amend(run, must_forget=forget, must_keep=keep, out=root / f"{run.folder.name} amended")
    wrong = sum(not gone[path] for path in forget) + sum(gone[path] for path in keep)
    print(
        f"{asked.pins} pins a side hold, {wrong} of them wrong before: {time.perf_counter() - started:.0f} s"
    )
    for title, each in (("before the pins", run), ("after the pins", pinned)):
        judge(title, base, each, rest, [asked.forget], retain)


def in_a_row(asked: argparse.Namespace, root: Path, given: list[Path], held_out: list[Path]) -> None:
    base, order = ovdu.load_model(asked.model), asked.forget.split(",")
    retain = {domain_of(path) for path in given} - set(order)
    for domain in (*order, *retain):
        heap_of([path for path in given if domain_of(path) == domain][::2], root / domain)
    run = base
    for place, domain in enumerate(order):
        folders = {name: root / name for name in (*order[place:], *retain)}
        run = ovdu.unlearn(folders, forget=domain, model=run, max_per_domain=60, out=root / f"run {place}")
        alone = ovdu.amend(run, remove=order[:place], out=root / f"alone {place}") if place else run
        judge(f"{domain} alone", base, alone, held_out, [domain], retain)
    judge("All in a row", base, run, held_out, order, retain)
    judge(
        "Without the second",
        base,
        ovdu.amend(run, remove=order[1], out=root / "less"),
        held_out,
        order,
        retain,
    )
    print(
        "Without any, the base's weights:",
        ovdu.amend(run, remove=order, out=root / "none").edited_fingerprint == base.fingerprint,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("words", "row"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--forget", required=True)
    parser.add_argument("--describe")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--sites", nargs="*", default=("pool", "tokens"))
    parser.add_argument("--pins", type=int, default=0, help="how many a side to amend each run with")
    parser.add_argument("--per-cell", type=int, default=40, help="the most held-out pictures of each cell")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"words": by_words, "row": in_a_row}[asked.part](
            asked, Path(folder), *halves(asked.data, asked.per_cell)
        )


if __name__ == "__main__":
    main()
