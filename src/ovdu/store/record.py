"""`run.json`. Released versions of this format must keep opening: add fields only with defaults."""

from importlib import metadata
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from ovdu.data.source import Source
from ovdu.data.split.record import SplitRecord
from ovdu.errors import OvduError
from ovdu.files import read_json, require_known_version
from ovdu.scoring.general import GeneralScores
from ovdu.scoring.metrics import Drift, Figures, Scores
from ovdu.store.settings import RunSettings

FORMAT_VERSION = 1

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
    drift: Drift | None = None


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
    drift: Drift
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


def library_versions(library: str) -> dict[str, str]:
    names = (*_LIBRARIES, "open_clip_torch", "timm") if library == "open_clip" else _LIBRARIES
    return {name: metadata.version(name) for name in names}


def read_record(path: Path) -> RunRecord:
    return read_stored(path, RunRecord, FORMAT_VERSION, "Copy it again.")


def read_stored(path: Path, kind: type[Stored], version: int, remedy: str) -> Stored:
    """A JSON file that ovdu wrote, in a format up to `version`. `remedy` is for one that is damaged."""
    content = read_json(path)
    require_known_version(path, content.get("format_version") if isinstance(content, dict) else None, version)
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise OvduError(f"{path} is damaged at '{place}': {problem['msg']}. {remedy}") from error
