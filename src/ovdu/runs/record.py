"""`run.json`. Released versions of this format must keep opening: add fields only with defaults."""

from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from ovdu.data.source import Source
from ovdu.data.split import SplitRecord
from ovdu.domain.classifier import Styles
from ovdu.errors import OvduError
from ovdu.evaluation.comparison import GeneralScores
from ovdu.evaluation.metrics import ErrorCount, ErrorRates, Figures, Scores
from ovdu.evaluation.outcomes import Mistake
from ovdu.files import read_json, require_known_version
from ovdu.methods.gate.ledger import GateRecord
from ovdu.runs.migrate import Json, migrate
from ovdu.settings import RunSettings

FORMAT_VERSION = 3

Dtype = Literal["float32", "float16", "bfloat16"]
Stored = TypeVar("Stored", bound=BaseModel)

_LIBRARIES = ("ovdu", "torch", "transformers", "safetensors", "pillow", "scikit-learn")


class Base(Figures):
    name: str
    revision: str | None
    library: str
    fingerprint: str


class Checkpoint(Figures):
    dtype: Dtype
    sha256: str
    """Of the weights file."""
    scores: Scores | None = None
    """Of that file, where `export` scored it. An fp32 file holds the very weights that `after` scored."""
    drift: ErrorRates | None = None


class Side(Figures):
    path: str
    side: Literal["forget", "retain"]
    """Where the picture is now."""

    @classmethod
    def of(cls, path: str, is_forgotten: bool) -> Self:
        return cls(path=path, side="forget" if is_forgotten else "retain")


class Coverage(Figures):
    pictures: int
    """How many were handed in with a side."""
    wrong_side: tuple[Side, ...]


class EarlierGates(Figures):
    """What the edits from before the newest one do to a run's pictures."""

    domains: tuple[str, ...]
    """Those that they already take, whether this run was to forget or to retain them."""
    set_aside: int
    """Pictures to retain that they take on purpose, and that no figure counts."""
    released: int = 0
    """Of those: forgotten before the newest gate, and no longer."""
    forgotten: int
    """Of the forget pictures."""
    lost: int
    """Of the retain pictures that count. The newest gate's own are the rest of the run's."""


class RunRecord(Figures):
    format_version: int = FORMAT_VERSION
    data: Source
    settings: RunSettings
    method_settings: dict[str, Any]
    method_sha256: str | None
    """Of the file of a user's own method."""
    base: Base
    versions: dict[str, str]
    seen_classes: tuple[str, ...]
    before: Scores
    after: Scores
    drift: ErrorRates | None
    """None for an amendment whose pictures are gone, or are those of a gate that it lifts."""
    general: tuple[GeneralScores, ...]
    warnings: tuple[str, ...]
    checkpoint: Checkpoint | None = None
    """What `model/` holds. None for a sweep's job, and for learned prompts."""
    has_add_ons: bool
    changed_weights: int
    seconds: dict[str, float]
    diagnostics: dict[str, Any]
    split: SplitRecord
    kept_pictures: tuple[str, ...]
    """The SHA-256 of each picture that was drawn from `keep`."""
    also_fitted: tuple[str, ...] = ()
    """The same for all else that the checkpoint was fitted to: in earlier runs, as pins, or as a heap."""
    method_version: int = 1
    edited_fingerprint: str | None = None
    """Binds the edit file to this record."""
    notes: tuple[str, ...] = ()
    data_notes: tuple[str, ...] = ()
    """Those of the notes that are about the pictures, and so hold for an amendment too."""
    measured_gate: str | None = None
    """The gate that the split was drawn for."""
    gates: tuple[GateRecord, ...] = ()
    """All that the edited model holds, oldest first."""
    coverage: Coverage | None = None
    """Of a heap, which has no held-out pictures: what the weights do to those that were handed in."""
    amended: str | None = None
    """The run that this one amends."""
    changed_sides: tuple[Side, ...] = ()
    """Of an amendment or a further takedown: the known pictures that it forgets or keeps anew."""
    ordinary: dict[str, ErrorCount] = Field(default_factory=dict)
    """By kind: built-in pictures that the gates must spare, from sources that no fit has used."""
    mistakes: tuple[Mistake, ...] = ()
    """The pictures behind `drift` and `ordinary` that were missed or lost. Worst first."""
    earlier: EarlierGates | None = None
    blanks_regions: bool | None = None
    """Whether every gate finds its domain inside other pictures. None without a gate."""
    confidently_wrong: int | None = None
    """Of the forget pictures: how many get a wrong class at over 90%. None without classes."""
    talks: bool = False
    is_tiled: bool = False
    """Whether the processor cuts pictures into tiles."""
    date: str | None = None
    by_words: bool = False
    """Whether words gave its pictures their sides, and no person has reviewed them."""

    styles: Styles | None = None
    """Of the newest gate: the named kinds of picture that go, and the nearest that stay."""

    @property
    def takedown(self) -> str:
        """The one that the split was drawn for: a gate's name, or a trained edit's domains."""
        return self.measured_gate or "+".join(self.split.forget)

    @property
    def is_lifted(self) -> bool:
        return bool(self.amended) and all(gate.name != self.takedown for gate in self.gates)

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        split = self.split
        sides = {picture.domain in split.forget for picture in split.test}
        labels = {picture.label for picture in split.pictures} - {None}
        if len(sides) < 2 or not labels | set(split.seen) <= set(split.classes) <= set(split.class_names):
            raise ValueError("its split lacks test pictures of a side, or the name of a class")
        return self


def library_versions(library: str) -> dict[str, str]:
    names = (*_LIBRARIES, "open_clip_torch", "timm") if library == "open_clip" else _LIBRARIES
    return {name: metadata.version(name) for name in names}


def read_record(path: Path) -> RunRecord:
    return read_stored(path, RunRecord, FORMAT_VERSION, "Copy it again.", migrate)


def read_stored(
    path: Path, kind: type[Stored], version: int, remedy: str, to_today: Callable[[Json], Json] = dict
) -> Stored:
    """A JSON file that ovdu wrote, in a format up to `version`. `remedy` is for one that is damaged."""
    content = read_json(path)
    require_known_version(path, content.get("format_version") if isinstance(content, dict) else None, version)
    try:
        return kind.model_validate(to_today(content))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the top"
        raise OvduError(f"{path} is damaged at '{place}': {problem['msg']}. {remedy}") from error
    except KeyError as error:
        raise OvduError(f"{path} is damaged: it lacks {error}. {remedy}") from error
    except (OvduError, TypeError, AttributeError) as error:  # from a setting's own check
        raise OvduError(f"{path} is damaged: {error} {remedy}") from error
