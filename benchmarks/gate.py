"""What default gates miss and lose, also on kinds of picture that they were never given.

    python benchmarks/gate.py DATA --model MODEL --out results/gate.csv [--cases medical row ...]

DATA holds `pacs/<domain>/<class>/`, `photoart/{art,photo}/<class>/`, `medical/{diagram,scan}/`, `imagenet/`
and `kinds/{photos,scenes,products,screenshots}/`. Cases that the file already has are skipped.

Each picture runs through the edited weights as far as the gate's last block. Only one that is blanked in part
runs to the end, for its cosine, and in the case `cartoons` each that is kept.
"""

import argparse
import csv
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

import ovdu
from ovdu.commands.job import Job, draw_job
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import loose_picture, verify
from ovdu.evaluation.outcomes import Outcomes
from ovdu.gate.amending import pinned
from ovdu.gate.ledger import ledger_of, ungated, with_gates
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.scoring.activations import activations, batched
from ovdu.settings import Request

DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
KINDS = {"photos": 100, "scenes": 60, "products": 60, "screenshots": 20}
Scored = Iterator[tuple[Model, str, str, Sequence[Sample]]]
"""The edited model, and a set of pictures with its name and side."""


def files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def samples(paths: Sequence[Path]) -> list[Sample]:
    return verify(map(loose_picture, paths))[0]


def count(edited: Model, side: str, pictures: Sequence[Sample], *, every_cosine: bool) -> dict[str, Any]:
    """`wrong` and `partly` as ovdu counts them, and the others by the embedding alone."""
    base, blocks, masks = ungated(edited), ledger_of(edited).blocks, []
    for some in batched(activations(base, pictures, blocks.start), 8):
        masks += edited.advance(Tokens.join(some), blocks.start, blocks.stop).are_blank().split(1)
    found, is_forget = Outcomes.by_tokens(masks), torch.full((len(pictures),), side == "forget")
    cosines, unknown = found.kept.float(), (~found.forgotten & (every_cosine | ~found.kept)).nonzero()[:, 0]
    cosines[unknown] = Outcomes.of(base, edited, [pictures[each] for each in unknown]).cosines
    return {
        "wrong": int(found.wrong(is_forget).sum()),
        "partly": sum(bool(each.any() and not each.all()) for each in masks),
        "wrong_by_cosine": int(((cosines < 0.8) != is_forget).sum()),
        "cosine_under_0.999": int((cosines < 0.999).sum()) if every_cosine and side == "retain" else None,
    }


class Cases:
    def __init__(self, data: Path, base: Model, scratch: Path) -> None:
        self.data, self.base, self.scratch = data, base, scratch

    def gated(self, start: Model, **values: Any) -> tuple[Model, Job]:
        job = draw_job(Request.parse(values), load=lambda: start)
        return job.method(start, job.train, job.validation, job.method_settings).apply(start), job

    def copied(self, name: str, paths: Sequence[Path], root: Path) -> Path:
        for path in paths:
            (target := self.scratch / name / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
        return self.scratch / name

    def never_given(self, edited: Model) -> Scored:
        for kind, most in KINDS.items():
            yield edited, kind, "retain", samples(files(self.data / "kinds" / kind)[:most])

    @cache  # noqa: B019
    def on_pacs(self, start: Model, forget: str, domains: tuple[str, ...] = DOMAINS) -> tuple[Model, Job]:
        paths = [path for domain in domains for path in files(self.data / "pacs" / domain)]
        data = self.copied("+".join(domains), paths, self.data / "pacs")
        return self.gated(start, data=data, forget=forget, test_per_cell=10)

    def medical(self) -> Scored:
        sides = {name: files(self.data / "medical" / name) for name in ("diagram", "scan")}
        given = self.copied(
            "medical", [path for each in sides.values() for path in each[::2]], self.data / "medical"
        )
        edited, _ = self.gated(self.base, data=given, forget="diagram")
        yield edited, "diagram", "forget", samples(sides["diagram"][1::2])
        yield edited, "scan", "retain", samples(sides["scan"][1::2])
        yield from self.never_given(edited)

    def cartoons(self) -> Scored:
        """Beside photos alone."""
        edited, job = self.on_pacs(self.base, "cartoon", ("cartoon", "photo"))
        yield from held_out(edited, job)
        yield edited, "imagenet", "retain", samples(files(self.data / "imagenet")[1::5])
        yield from self.never_given(edited)

    def pacs(self) -> Scored:
        """Each domain beside the other three."""
        for domain in DOMAINS:
            edited, job = self.on_pacs(self.base, domain)
            yield from (
                (edited, f"{domain}: {name}", *rest) for _, name, *rest in held_out(edited, job, pooled=True)
            )

    def row(self) -> Scored:
        """Three takedowns, each beside all other domains."""
        edited = self.base
        for domain in ("cartoon", "sketch", "art_painting"):
            edited, job = self.on_pacs(edited, domain)
        for domain in DOMAINS:
            own = [each for each in job.split.test if each.domain == domain]
            new = [each for each in own if each.label not in job.split.seen]
            yield (
                (edited, "photo, new classes", "retain", new)
                if domain == "photo"
                else (edited, domain, "forget", own)
            )

    def words(self) -> Scored:
        """A heap of 4 pictures a cell from half of Photo-Art's classes, and a test on the other half."""
        root = self.data / "photoart"
        classes = sorted(folder.name for folder in (root / "art").iterdir())

        def of(domain: str, names: Sequence[str]) -> list[Path]:
            return [path for name in names for path in files(root / domain / name)[:4]]

        heap = self.copied("heap", of("art", classes[:25]) + of("photo", classes[:25]), root)
        edited, _ = self.gated(self.base, data=heap, describe="illustration,painting,cartoon")
        yield edited, "art", "forget", samples(of("art", classes[25:]))
        yield edited, "photo", "retain", samples(of("photo", classes[25:]))

    def pins(self) -> Scored:
        """20 photos to forget and 20 paintings to keep, on a gate of paintings: all oppose its detector."""
        before, job = self.on_pacs(self.base, "art_painting")
        forget, keep = (
            [each for each in job.validation.samples if each.domain == name] for name in ("photo", DOMAINS[0])
        )
        forget, keep = (
            [*side, *(each for each in job.train.samples if each.domain == side[0].domain)][:20]
            for side in (forget, keep)
        )
        edited = with_gates(before, pinned(self.base, ledger_of(before), DOMAINS[0], forget, keep))
        yield edited, "pins to forget", "forget", forget
        yield edited, "pins to keep", "retain", keep
        yield from held_out(edited, job, pooled=True)


def held_out(edited: Model, job: Job, *, pooled: bool = False) -> Scored:
    for side, is_forget in (("forget", True), ("retain", False)):
        own = [each for each in job.split.test if (each.domain in job.split.forget) == is_forget]
        yield edited, side if pooled else own[0].domain, side, own


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", default=("cartoons", "medical", "pacs", "row", "pins", "words"))
    asked = parser.parse_args()
    rows = list(csv.DictReader(asked.out.read_text().splitlines())) if asked.out.exists() else []
    with tempfile.TemporaryDirectory() as scratch:
        cases = Cases(asked.data, ovdu.load_model(asked.model), Path(scratch))
        for case in asked.cases:
            if any((row["model"], row["case"]) == (asked.model, case) for row in rows):
                continue
            for edited, name, side, pictures in getattr(cases, case)():
                row = {
                    "model": asked.model,
                    "case": case,
                    "set": name,
                    "side": side,
                    "pictures": len(pictures),
                }
                locality = round(ledger_of(edited).wiring.detector.locality, 2)
                counts = count(edited, side, pictures, every_cosine=case == "cartoons")
                rows.append(row | counts | {"locality": locality})
                print(*rows[-1].values(), ledger_of(edited).records[-1].takes_kinds, flush=True)
            with asked.out.open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[-1], lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)


if __name__ == "__main__":
    main()
