"""`run.json`, the record of a run. Released records must keep opening, so a new field needs a default."""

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
    """Of that file, if `export` scored it. An fp32 file holds the same weights that `after` scored."""
    drift: ErrorRates | None = None


class PictureSide(Figures):
    path: str
    side: Literal["forget", "retain"]
    """Whether the edited model forgets or retains the picture."""

    @classmethod
    def of(cls, path: str, is_forgotten: bool) -> Self:
        return cls(path=path, side="forget" if is_forgotten else "retain")


class Coverage(Figures):
    """What the edited model does to all the pictures that words or a manifest sorted."""

    pictures: int
    wrong_side: tuple[PictureSide, ...]


class EarlierEdits(Figures):
    """What the model already did to a run's pictures before the run's own edit."""

    domains: tuple[str, ...]
    """The domains that it already forgot, whether this run was to forget or to retain them."""
    set_aside: int
    """How many pictures to retain it already forgot on purpose. No figure counts them as lost."""
    released: int = 0
    """How many of those the new edit no longer forgets."""
    forgotten: int
    """How many of the pictures to forget it already forgot."""
    lost: int
    """How many of the counted pictures to retain it already lost."""


class TrainedTakedown(Figures):
    """A domain that was forgotten by changing the tower's own weights. Unlike a gate, it cannot be lifted."""

    name: str
    describe: tuple[str, ...] = ()
    styles: Styles | None = None
    takes_kinds: tuple[str, ...] | None = None
    """As in `Edit`."""


class Recipe(Figures):
    """How the run's edit was made. An amendment keeps this part of the record as it is."""

    data: Source
    settings: RunSettings
    method_settings: dict[str, Any]
    method_sha256: str | None
    """Of the file of a user's own method."""
    method_version: int = 1
    seen_classes: tuple[str, ...]
    kept_pictures: tuple[str, ...]
    """The SHA-256 of each picture that was drawn from `keep`."""
    by_words: bool = False
    """Whether words labelled its pictures, and no person has reviewed those labels."""
    data_notes: tuple[str, ...] = ()
    """The notes that are about the pictures, and so hold for an amendment too."""
    diagnostics: dict[str, Any]
    advice: dict[str, str] = Field(default_factory=dict)
    """What the method advises if forgetting (`forget`) or retention (`retain`) fails."""
    measured_gate: str | None = None
    """The gate that the split was drawn for."""
    trained: tuple[TrainedTakedown, ...] = ()
    """Every takedown that is trained into the weights, oldest first."""


class EditedWeights(Figures):
    """What can be said of the base and the edited model without a picture."""

    base: Base
    versions: dict[str, str]
    date: str | None = None
    edited_fingerprint: str | None = None
    """Binds the edit file to this record."""
    changed_weights: int
    has_add_ons: bool
    gates: tuple[GateRecord, ...] = ()
    """Every gate that the edited model holds, oldest first."""
    styles: Styles | None = None
    """Of the newest takedown: the named styles that go, and the nearest that stay."""
    blanks_regions: bool | None = None
    """Whether every gate finds its domain inside other pictures. None without a gate."""
    talks: bool = False
    """Whether the model is a generative VLM."""
    is_tiled: bool = False
    """Whether the processor cuts pictures into tiles."""


class Measurements(Figures):
    """The edited model beside the original base, on the run's own pictures and on built-in ones."""

    split: SplitRecord
    before: Scores
    after: Scores
    drift: ErrorRates | None
    """None for an amendment whose pictures are gone, or are those of a gate that it lifts."""
    confidently_wrong: int | None = None
    """How many pictures to forget get a wrong class with over 90% confidence. None without classes."""
    ordinary: dict[str, ErrorCount] = Field(default_factory=dict)
    """For each kind of held-out built-in picture that must stay, how many are lost."""
    mistakes: tuple[Mistake, ...] = ()
    """The missed and lost pictures behind `drift` and `ordinary`, worst first."""


class RunLog(Figures):
    """What else the command found and said while it made the run."""

    general: tuple[GeneralScores, ...]
    coverage: Coverage | None = None
    """Only where the method was given every picture, so that none is held out."""
    earlier: EarlierEdits | None = None
    amended: str | None = None
    """The run that this one amends."""
    changed_sides: tuple[PictureSide, ...] = ()
    """The known pictures that an amendment or a further takedown newly forgets, or no longer forgets."""
    also_fitted: tuple[str, ...] = ()
    """The SHA-256 of each picture outside the training split that any edit of the model was fitted to."""
    warnings: tuple[str, ...]
    notes: tuple[str, ...] = ()
    seconds: dict[str, float]


class RunRecord(RunLog, Measurements, EditedWeights, Recipe):
    """The four parts, as one flat JSON object."""

    format_version: int = FORMAT_VERSION
    checkpoint: Checkpoint | None = None
    """What `model/` holds. None for a sweep's job, and for learned prompts."""

    @classmethod
    def of(cls, recipe: Recipe, weights: EditedWeights, measurements: Measurements, log: RunLog) -> Self:
        """Each part may be a whole record, of which only that part's fields are taken."""
        parts: dict[type[Figures], Figures] = {Recipe: recipe, EditedWeights: weights}
        parts |= {Measurements: measurements, RunLog: log}
        return cls(**{key: getattr(part, key) for kind, part in parts.items() for key in kind.model_fields})

    @property
    def takedown(self) -> str:
        """The name of the takedown that the split was drawn for."""
        return self.measured_gate or (self.trained[-1].name if self.trained else "+".join(self.split.forget))

    @property
    def takedowns(self) -> tuple[TrainedTakedown | GateRecord, ...]:
        """All that are in force, oldest first. Gates are always on top of trained edits."""
        return (*self.trained, *self.gates)

    @property
    def is_lifted(self) -> bool:
        """Whether an amendment has lifted the gate that the split was drawn for."""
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
