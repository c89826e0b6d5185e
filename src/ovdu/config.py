"""Immutable, validated settings. They own every default."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
)

from ovdu.errors import OvduError, unknown
from ovdu.files import read_lines, read_text
from ovdu.names import name_key

if TYPE_CHECKING:
    from ovdu.examples import Examples
    from ovdu.models.model import Model

DEFAULT_MODEL = "google/siglip-base-patch16-224"
DEFAULT_METHOD = "gate"
DEFAULT_TEMPLATE = "a photo of a {}."
DEFAULT_SAY = "I cannot see this picture."
LONGEST_ANSWER = 100
MIN_BOX_SCORE = 0.1
DEFAULT_UNLIKE = "photo"
_SEPARATORS = ",;\t|"


def parse_names(value: Any) -> Any:
    """Read `a,b` or `@file` as a tuple of names. A value that is not text passes through."""
    if not isinstance(value, str):
        return value
    if value.startswith("@"):
        return _names_in(Path(value[1:]).expanduser())
    return tuple(name.strip() for name in value.split(",") if name.strip())


def _names_in(path: Path) -> tuple[str, ...]:
    """A file has one name a line, which may contain commas, or a single line with separators between them."""
    text = read_text(path)
    if re.fullmatch(r"\s*(\[.*\]|\{.*\})\s*", text, re.DOTALL):
        raise OvduError(f"{path} holds JSON or a Python list. Write one entry a line, without brackets.")
    lines = [line for line in text.splitlines() if line.strip(f"{_SEPARATORS} ")]
    if len(lines) == 1:
        lines = re.split(f"[{_SEPARATORS}]", lines[0])
    if not (
        names := tuple(filter(None, (" ".join(line.split()).strip(f'{_SEPARATORS}" ') for line in lines)))
    ):
        raise OvduError(f"{path} is empty. Write one entry a line.")
    return names


def distinct_labels(labels: tuple[str, ...]) -> tuple[str, ...]:
    """Keep the first spelling of each label, since a repeated label would split its probability."""
    first: dict[str, str] = {}
    for label in labels:
        first.setdefault(name_key(label), label)
    return tuple(first.values())


Preset = Literal["default", "paper", "plain"]
Grid = Mapping[str, Sequence[Any]]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Names = Annotated[tuple[str, ...], BeforeValidator(parse_names)]


def parse_templates(value: Any) -> Any:
    """One template or several. `@file` holds one a line, and a comma is part of a template."""
    if not isinstance(value, str | list | tuple):
        return value
    templates: list[str] = []
    for item in [value] if isinstance(value, str) else map(str, value):
        templates += read_lines(Path(item[1:]).expanduser()) if item.startswith("@") else [item]
    for template in templates:
        if "{}" not in template:
            raise OvduError(
                f"The template '{template}' has no {{}} for the class name, as '{DEFAULT_TEMPLATE}' has."
            )
    return templates or [DEFAULT_TEMPLATE]


Templates = Annotated[tuple[str, ...], BeforeValidator(parse_templates)]


def setting_key(name: str) -> str:
    """`Seen-Fraction` is `seen_fraction`."""
    return name.strip().lower().replace("-", "_")


def unset_if_none(value: Any) -> Any:
    """TOML and the command line have no null, so the word `none` stands for it."""
    return None if isinstance(value, str) and value.lower() == "none" else value


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate what a user gave, with errors that name the setting."""
        for key in values:
            if key not in cls.model_fields:
                raise unknown("setting", key, cls.model_fields)
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise OvduError(explain(error)) from error

    def replace(self, **changes: Any) -> Self:
        return self.parse({**self.model_dump(), **changes})


def explain(error: ValidationError) -> str:
    """One sentence on the first invalid setting."""
    problems = error.errors()
    first = problems[0]
    reasons = " or ".join(
        problem["msg"].removeprefix("Value error, ")
        for problem in problems
        if problem["loc"][:1] == first["loc"][:1]
    )
    if not first["loc"]:
        return f"{reasons}."
    if first["type"] == "missing":
        return f"The setting '{first['loc'][0]}' is required."
    return f"Invalid value {first['input']!r} for '{first['loc'][0]}': {reasons}."


class SplitSettings(Settings):
    """Which pictures a run trains, validates and tests on."""

    forget: Names = ()
    """Forget these domains."""
    seen_fraction: float | None = Field(None, gt=0, le=1)
    """Train on this share of the classes. If unset, it is half, and two at least."""
    seen: Names = ()
    """Train on these classes, or those of @FILE, in place of a share."""
    shots: PositiveInt = 8
    """Train on this many pictures of each seen class in each domain."""
    seed: Seed = 0
    """This decides the split and every other random choice."""
    test_per_cell: PositiveInt | Literal["all"] = 20
    """Test on this many pictures of each class in each domain."""
    validation_per_cell: int = Field(4, ge=0)
    """Validate on this many pictures of each seen class in each domain."""
    max_per_domain: PositiveInt = 300
    """Without classes, draw this many pictures from each domain."""


class EntanglementSettings(Settings):
    forget: Names = ()
    pictures: PositiveInt = 64
    """Draw at most this many pictures from each domain."""
    rank: PositiveInt = 10
    """Span each subspace with this many top singular vectors."""
    centre: bool = False
    """Subtract each side's mean first. Otherwise the first singular vector is about that mean."""
    seed: Seed = 0


class Cost(NamedTuple):
    """A method's rough cost, for `sweep --dry-run`. The unit of time is one picture's forward pass."""

    training: float
    """Making one edit, apart from the base model's first pass over the training pictures."""
    scoring: float
    """Scoring one picture with the edit. The layers before the first changed one come from the cache."""
    edit_bytes: int


class MethodSettings(Settings):
    """The base class of a method's own settings.

    Its class variables and methods are all that the rest of the package knows about a method.
    """

    version: ClassVar[int] = 1
    """Raise it when the same settings come to give another edit, so that no sweep mixes the two."""
    needs_classes: ClassVar[bool] = True
    """A method that needs no class labels also takes `--describe` and manifests from `sort`."""
    cross_validates: ClassVar[bool] = False
    """If true, the method is given every picture that words or a manifest sorted, and must return
    `Edit.held_out`. Otherwise some of those pictures are held out as a test split."""
    trains: ClassVar[bool] = True
    """Whether it changes the tower's own weights, which could undo earlier takedowns. Such a method is
    refused on a model that holds a gate."""
    paper_preset: ClassVar[Mapping[str, Any]] = {}
    """What `--preset paper` changes."""
    plain_preset: ClassVar[Mapping[str, Any]] = {}
    """What `--preset plain` changes after that."""
    grid: ClassVar[Grid] = {}
    """What `--select` searches."""
    plain_grid: ClassVar[Grid] = {}
    """What it searches instead, with `--preset plain`."""

    @classmethod
    def preset(cls, name: Preset) -> dict[str, Any]:
        """The values that stand in for the defaults."""
        paper = dict(cls.paper_preset)
        return {"default": {}, "paper": paper, "plain": {**paper, **cls.plain_preset}}[name]

    def for_model(self, model: "Model") -> Self:
        """Resolve the settings whose defaults depend on the model. The run records the result."""
        return self

    def require_model(self, model: "Model") -> None:
        """Raise an `OvduError` if the method cannot edit this model. No picture has gone through it yet."""

    def require_runnable(self, model: "Model", validation: "Examples") -> None:
        """The same, for what also depends on the data. A sweep calls it before its first job."""

    def cost(self, model: "Model", train: "Examples") -> Cost:
        """By default a method trains for no time, and writes an edit as large as the last layer."""
        last_layer = model.tower.names(model.tower.pool_depth)
        return Cost(training=0, scoring=1, edit_bytes=sum(model.weights[name].nbytes for name in last_layer))

    def advice(self, side: Literal["forget", "retain"]) -> str | None:
        """A sentence on what to change when held-out forgetting, or retention, fails the verdict."""
        return None
