"""What each of the gate's rules and tuned constants is worth: the gate is made again without each in turn.

    python -m benchmarks.gate_ablation DATA --model MODEL --out results/gate-ablation.csv [--parts regions]

`picture_sets.py` describes DATA. Only its "given" parts are used. A gate is fitted on up to 24 pictures a
side from their first halves, and validated on up to 32 of each set from their second halves, which show other
classes. Each picture passes through the tower once, and is then cached. Rows that the file has are skipped.

- `pooled` and `regions` refit a classifier, and give its errors in percent.
- `circuit` writes the blocks again, and runs them in fp32, int8 and NF4.
"""

import argparse
import csv
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

import ovdu
from benchmarks.picture_sets import picture_sets
from ovdu.data.pictures import loose_picture, verify
from ovdu.domain import classifier as domain
from ovdu.domain.vocabulary import Vocabulary
from ovdu.methods.gate import circuit, residual_stream
from ovdu.methods.gate import pooled_classifier as pooled
from ovdu.methods.gate import token_classifier as token
from ovdu.methods.gate.blank_token import blank_token
from ovdu.methods.gate.method import GateSettings, gate_depth
from ovdu.methods.gate.token_data import (
    FOLDS,
    Role,
    Row,
    TokenData,
    built_in_rows,
    embeddings_of,
    region_rows,
    tokens_of,
)
from ovdu.models.forms import FORMS
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens

Change = tuple[Any, str, Any]
"""A module, the name of one of its constants or functions, and what replaces that."""
Figures = dict[str, float]

TAKEDOWNS = {
    "cartoons": "PACS photos",
    "paintings": "PACS photos",
    "sketches": "PACS photos",
    "diagrams": "scans",
    "artworks": "Photo-Art photos",
}
"""What each retains. The first three are also fitted with regions, and the first is written as a circuit."""
PHOTOS = "PACS photos", "Photo-Art photos", "ImageNet"
ARTWORKS = {"cartoons", "paintings", "sketches"}
"""Photo-Art's artworks are of these very styles, so neither counts as a neighbour of the other."""


def nothing(*_: Any) -> None:
    """Takes the place of a rule that is left out."""


POOLED: dict[str, list[Change]] = {
    "no built-in negatives": [(domain, "_BUILT_IN", 1e-9)],
    "no restyled negatives": [(domain, "_RESTYLED", 1e-9)],
    "equal weights of the negatives": [
        (domain, name, 1 / 3) for name in ("_RETAINED", "_BUILT_IN", "_RESTYLED")
    ],
    "one restyled negative a phrase": [(domain, "_RESTYLED_PER_PHRASE", 1)],
    "no margin": [(domain, "_MARGIN", 0), (domain, "_WIDE_MARGIN", 0)],
    "no wider margin for wide domains": [(domain, "_WIDE_FROM", math.inf)],
    "every style that is named is meant": [(domain, "_COVERED", 1)],
    "no raised threshold": [(pooled, "_TOLERANCE", 100)],
    "no tolerance in the threshold": [(pooled, "_TOLERANCE", 1)],
}
TRAINING: dict[str, list[Change]] = {
    "no slack for retained pictures": [(token, "_RETAIN_SLACK", 0)],
    "no free border around inserts": [(token, "_INSIDE_ABOVE", 0.5), (token, "_OUTSIDE_BELOW", 0.5)],
    "half the steps": [(token, "STEPS", 100)],
    "4 ReLU units": [(token, "RELU_UNITS", 4)],
}
CALIBRATION: dict[str, list[Change]] = {
    "no scale of the picture score": [(token, "_picture_scale", lambda *_: 1.0)],
    "no prior on the scale": [(token, "_SCALE_PRIOR", 0)],
    "a miss costs as much as a loss": [(token, "_MISSES_PER_LOSS", 1)],
    "always the highest region weight": [(token, "_finds_regions", lambda *_: True)],
    "no limit on touched pictures": [(token, "_MOST_TOUCHED", 1)],
    "no least share of regions found": [(token, "_LEAST_FOUND", 0)],
    "no limit on spilling into scenes": [(token, "_MOST_SPILLED", 1)],
}
"""These leave the training as it is, so its result is reused."""
CIRCUIT: dict[str, list[Change]] = {
    "no balancing of neurons": [(circuit, "_balance", nothing)],
    "no bias for the usual logit": [(circuit, "_USUAL_LOGIT", 0)],
    "no gain in removing signals": [(circuit, "_REMOVAL_GAIN", 1)],
    "one step": [(circuit, "_MOST_STEPS", 1)],
    "no early subtraction": [(circuit, "_subtract_early", nothing)],
    "no masking": [(circuit, "_mask_hidden_parts", nothing)],
    "no dither": [(circuit, "_DITHER", 0)],
    "no neuron for opposites": [(circuit, "_blank_opposites", nothing)],
    "signals by variance alone": [(residual_stream, "_SENSITIVITY", 0)],
    "no clearance of signals": [(residual_stream, "_CLEARANCE", 0)],
}
BASELINE = "nothing"
OTHER_SEEDS = "nothing, seed 1", "nothing, seed 2"
"""They show how large a difference chance alone makes."""


@contextmanager
def changed(changes: Sequence[Change]) -> Iterator[None]:
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        yield


def percent(flags: Tensor) -> float:
    return 100 * float(flags.float().mean())


class Study:
    def __init__(self, data: Path, model: Model) -> None:
        self.model, self.sets = model, picture_sets(data)
        self.late, self.early = (gate_depth(model, GateSettings(regions=each)) for each in (False, True))
        self.validation = {
            name: self.rows(name, Role.RETAIN, half=1)
            for name in dict.fromkeys([*TAKEDOWNS, "scans", *PHOTOS])
        }
        for name in ("domain", "stream", "tokens", "pooled_inputs", "region_inputs"):
            setattr(self, name, cache(getattr(self, name)))

    def rows(self, name: str, role: Role, half: int = 0) -> list[Row]:
        given = self.sets[name].given
        paths = given[len(given) // 2 :] if half else given[: len(given) // 2]
        count = min(len(paths), 32 if half else 24)
        samples = verify(loose_picture(paths[index * len(paths) // count]) for index in range(count))[0]
        return [Row(sample, role, index % FOLDS, is_whole=True) for index, sample in enumerate(samples)]

    def given(self, name: str) -> tuple[list[Row], list[Row]]:
        return self.rows(name, Role.FORGET), self.rows(TAKEDOWNS[name], Role.RETAIN)

    def read_once(self) -> None:
        """From the shallowest depth up, so that each pass continues from the cache of the one before."""
        own = [row for name in TAKEDOWNS for side in self.given(name) for row in side]
        rows = [*built_in_rows(), *own, *(row for each in self.validation.values() for row in each)]
        for depth in (self.early, self.late):
            for _ in tokens_of(self.model, depth, rows):
                pass

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.model)

    def domain(self, name: str, covered: float) -> domain.Domain:
        """`covered` is only a key of the cache."""
        return domain.Domain.of(
            self.vocabulary, *(embeddings_of(self.model, each) for each in self.given(name))
        )

    def stream(self, depth: int) -> residual_stream.ResidualStream:
        return residual_stream.measure_stream(self.model, depth)

    def tokens(self, name: str, depth: int) -> Tensor:
        """Of a set's validation pictures."""
        return torch.stack([each for _, each in tokens_of(self.model, depth, self.validation[name])])

    def errors(self, name: str, blanks: Callable[[Tensor], Tensor], depth: int) -> Figures:
        """A picture is missed if any token stays, and lost if over a quarter of its tokens are blanked."""
        others = [
            each for each in self.validation if each != name and {each, name} - ARTWORKS != {"artworks"}
        ]
        shares = {each: blanks(self.tokens(each, depth)).float().mean(1) for each in (name, *others)}
        photos = torch.cat([shares[each] for each in PHOTOS])
        styles = torch.cat([shares[each] for each in others if each not in PHOTOS])
        retained = torch.cat([photos, styles])
        return {
            "missed": percent(shares[name] < 1),
            "photos lost": percent(photos > 0.25),
            "styles lost": percent(styles > 0.25),
            "touched": percent((retained > 0) & (retained <= 0.25)),
        }

    def pooled_inputs(self, name: str, kinds: tuple[str, ...]) -> tuple[list[Row], list[Change]]:
        """The rows, and changes under which a fit reads nothing again."""
        rows = [*built_in_rows(kinds), *chain(*self.given(name))]
        tokens, embeddings = list(tokens_of(self.model, self.late, rows)), embeddings_of(self.model, rows)
        return rows, [
            (pooled, "tokens_of", lambda *_: tokens),
            (pooled, "embeddings_of", lambda *_: embeddings),
        ]

    def fit_pooled(self, name: str) -> pooled.PooledClassifier:
        found, model = self.domain(name, domain._COVERED), self.model
        rows, cached = self.pooled_inputs(name, found.kinds)
        keys, scale = pooled.pooling_keys(model, self.late), self.stream(self.late).scale
        with changed(cached):
            return pooled.fit_pooled_classifier(model, self.late, keys, scale, rows, found, 1)[0]

    def pooled(self, name: str, ablation: str) -> Figures:
        with changed(POOLED.get(ablation, [])):
            fitted = self.fit_pooled(name)
        figures = self.errors(name, lambda tokens: fitted.logits(tokens)[:, None] > 0, self.late)
        return {key: value for key, value in figures.items() if key != "touched"}

    def region_inputs(self, name: str) -> tuple[TokenData, Tensor, TokenData, list[Any]]:
        """The training data, its attention, validation pictures in ImageNet scenes, and the trained units."""
        built_in, own = built_in_rows(self.domain(name, domain._COVERED).kinds), [*chain(*self.given(name))]
        rows = [*built_in, *own, *region_rows(own, built_in, 0, tiles=False)]
        data = TokenData.read(self.model, self.early, rows)
        attention = self.stream(self.early).attention(data.tokens)
        inserts = [row._replace(role=Role.FORGET) for row in self.validation[name][::2]]
        pasted = region_rows(inserts, self.validation["ImageNet"], 1, tiles=False)
        trained = token._train(data, attention, torch.ones(len(rows)), torch.Generator().manual_seed(0))
        return data, attention, TokenData.read(self.model, self.early, pasted), trained

    def fit_regions(self, name: str, ablation: str = BASELINE) -> token.TokenClassifier:
        data, attention, _, trained = self.region_inputs(name)
        seed = 1 + OTHER_SEEDS.index(ablation) if ablation in OTHER_SEEDS else 0
        reused = [(token, "_train", lambda *_: trained), *CALIBRATION.get(ablation, [])]
        with changed([] if seed else TRAINING.get(ablation, reused)):
            return token.fit_token_classifier(data, attention, 1, seed).classifier

    def regions(self, name: str, ablation: str) -> Figures:
        fitted, pasted = self.fit_regions(name, ablation), self.region_inputs(name)[2]

        def blanks(tokens: Tensor) -> Tensor:
            return token.token_logits(fitted.scores(tokens), self.attention(tokens)) > 0

        inside = blanks(pasted.tokens)
        return self.errors(name, blanks, self.early) | {
            "of inserts": percent(inside[pasted.covered > 0.5]),
            "of their scenes": percent(inside[pasted.covered == 0]),
            "region weight": fitted.region_weight,
        }

    @cached_property
    def attention(self) -> Callable[[Tensor], Tensor]:
        """Tensors are hashed by identity, so that each set's is computed once."""
        return cache(
            lambda tokens: self.stream(self.early).attention(F.layer_norm(tokens.float(), tokens.shape[-1:]))
        )

    @cached_property
    def classifiers(self) -> dict[str, Any]:
        return {"pooled": self.fit_pooled("cartoons"), "regions": self.fit_regions("cartoons")}

    def circuit(self, kind: str, ablation: str) -> Figures:
        model, regions, changes = self.model, kind == "regions", CIRCUIT.get(ablation, [])
        depth, fitted = self.early if regions else self.late, [self.classifiers[kind]]
        stream, blank = self.stream(depth), blank_token(model, depth, "", regions=regions)
        with changed(changes):
            if changes and changes[0][0] is residual_stream:
                with changed([(residual_stream, "_VERSION", ablation)]):
                    stream = residual_stream.measure_stream(model, depth)
            gated = circuit.with_circuit(
                model, depth, stream, *(([], fitted) if regions else (fitted, [])), blank
            )
        # The 3 pictures of each side on which the classifier is surest, so that any error is the circuit's.
        forget, retain = (self.tokens(each, depth) for each in ("cartoons", "PACS photos"))
        forget, retain = (
            forget[fitted[0].logits(forget).topk(3)[1]],
            retain[(-fitted[0].logits(retain)).topk(3)[1]],
        )
        figures, stop = {}, depth + circuit.BLOCKS
        for name in ("fp32", "int8", "nf4"):
            with FORMS[name].running():
                after = gated.advance(
                    Tokens.of(torch.cat([forget, retain]).to(FORMS[name].rest)), depth, stop
                )
            blanked, kept = after.values.float().chunk(2)
            figures[f"{name} wrong tokens"] = percent(after.are_blank() != (torch.arange(6) < 3)[:, None])
            figures[f"{name} token drift"] = float(1 - F.cosine_similarity(kept, retain, dim=-1).mean())
            figures[f"{name} blank drift"] = float(1 - F.cosine_similarity(blanked, blank, dim=-1).mean())
            if name == "fp32":
                old, new = (model.forward(Tokens.of(each), depth).embedding for each in (retain, kept))
                figures["embedding drift"] = float(1 - F.cosine_similarity(old, new).mean())
                figures |= leaks(forget, blanked, blank)
        return figures | {"opposites": opposites(gated, retain[:1], stream, blank, depth)}


def leaks(before: Tensor, after: Tensor, blank: Tensor) -> Figures:
    """The slope of blanked tokens on their content, and the correlation in the parts that a norm hides."""
    old, new = before.flatten(0, 1).double(), (after.double() - blank).flatten(0, 1)
    hidden = torch.linalg.qr(torch.stack([blank, torch.ones_like(blank)], 1).double()).Q
    # Each picture's own mean is taken out, since a constant of one picture masks nothing within it.
    parts = [
        (each - each.mean(1, keepdim=True)).flatten(0, 1) @ hidden
        for each in (before.double(), after.double())
    ]
    old, new = (each - each @ hidden @ hidden.T for each in (old - old.mean(0), new))
    return {
        "trace": abs(float((old * new).sum() / old.square().sum())),
        "largest residue": float(new.abs().max()),
        "hidden parts": float(F.cosine_similarity(*parts, dim=0).abs().max()),
    }


def opposites(gated: Model, picture: Tensor, stream: Any, blank: Tensor, depth: int) -> float:
    """The percentage of tokens that become −v, as a picture's scores rise through the threshold."""
    scored = gated.advance(Tokens.of(picture[:, :16]), depth, depth + 1).values
    raised = scored + torch.linspace(0.15, 0.3, 60)[:, None, None] * stream.signals[token.PICTURE]
    after = gated.advance(Tokens.of(raised), depth + 1, depth + circuit.BLOCKS).values
    return percent(F.cosine_similarity(after, blank, dim=-1) < -0.6)


PARTS = {
    "pooled": (list(TAKEDOWNS), [BASELINE, *POOLED]),
    "regions": (list(TAKEDOWNS)[:3], [BASELINE, *OTHER_SEEDS, *CALIBRATION, *TRAINING]),
    "circuit": (["pooled", "regions"], [BASELINE, *CIRCUIT]),
}
"""The cases and the ablations of each."""


def summarise(rows: Sequence[dict[str, Any]], part: str) -> None:
    """A classifier's figures are means over the takedowns. The circuit's stay apart for each kind of gate."""
    table: dict[str, dict[str, list[float]]] = {}
    for row in (each for each in rows if each["part"] == part):
        title = f"{row['case']}: {row['ablation']}" if part == "circuit" else row["ablation"]
        table.setdefault(title, {}).setdefault(row["figure"], []).append(float(row["value"]))
    print(f"\n{part}:", ", ".join(next(iter(table.values()))))
    for title, figures in table.items():
        print(f"{title:42}", *(f"{fmean(values):8.3g}" for values in figures.values()))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    asked = parser.parse_args()
    study = Study(asked.data, ovdu.load_model(asked.model, device="cpu"))
    study.read_once()
    rows = list(csv.DictReader(asked.out.read_text().splitlines())) if asked.out.exists() else []
    for part in asked.parts:
        cases, ablations = PARTS[part]
        for ablation, case in ((ablation, case) for ablation in ablations for case in cases):
            key = {"model": asked.model, "part": part, "ablation": ablation, "case": case}
            if not any(key.items() <= row.items() for row in rows):
                figures = getattr(study, part)(case, ablation)
                rows += [key | {"figure": name, "value": f"{value:.3g}"} for name, value in figures.items()]
                with asked.out.open("w", newline="") as file:
                    writer = csv.DictWriter(file, rows[0], lineterminator="\n")
                    writer.writeheader()
                    writer.writerows(rows)
        summarise([row for row in rows if row["model"] == asked.model], part)


if __name__ == "__main__":
    main()
