"""Each command's arguments, declared once with their types, defaults and help.

A class here is both the signature of a public function, through `takes`, and the command line that
`cli/app.py` builds from its `Flag`s. The module imports nothing heavy, so that `--help` answers at once.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, ParamSpec, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, SkipValidation, ValidationError
from pydantic.dataclasses import dataclass

from ovdu import config
from ovdu.config import EntanglementSettings, SplitSettings
from ovdu.errors import OvduError, unknown

if TYPE_CHECKING:
    from ovdu.runs.run import ModelLike, Run
else:
    ModelLike = Run = Any

P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")


class Flag(NamedTuple):
    """How an argument is typed on the command line. One that is not keyword-only is positional there too."""

    metavar: str | None
    """None for a switch, which takes no value and inverts the default."""
    help: str
    many: Literal["values", "names", "pairs"] | None = None
    """How a repeatable flag's values are read: as they are, as `A,B` or `@FILE`, or as `NAME=VALUE`."""
    name: str | None = None
    """The flag, if it is not spelled like the argument."""
    panel: str | None = None

    @classmethod
    def of(cls, owner: type[config.Settings], setting: str, metavar: str | None, **more: Any) -> "Flag":
        """The flag of a setting, which has its description where it is declared."""
        return cls(metavar, str(owner.model_fields[setting].description), **more)


def takes(arguments: Callable[P, A]) -> Callable[[Callable[[A], R]], Callable[P, R]]:
    """Turn a function of one object of arguments into a public function with those arguments."""

    def decorate(function: Callable[[A], R]) -> Callable[P, R]:
        @wraps(function)
        def public(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(parse(arguments, *args, **kwargs))

        vars(public)["__signature__"] = inspect.signature(arguments)
        return public

    return decorate


def parse(arguments: Callable[..., A], /, *args: Any, **kwargs: Any) -> A:
    """Validate what a user gave, with errors that name the argument."""
    signature = inspect.signature(arguments)
    for key in kwargs.keys() - signature.parameters.keys():
        raise unknown("setting", key, signature.parameters)
    try:
        return arguments(**signature.bind(*args, **kwargs).arguments)
    except ValidationError as error:
        raise OvduError(config.explain(error)) from error


def listed(paths: "Paths") -> Sequence[str | Path]:
    return [paths] if isinstance(paths, str | Path) else list(paths)


def absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


Paths = SkipValidation[str | Path | Sequence[str | Path]]
Names = Annotated[Sequence[str], BeforeValidator(config.parse_names), AfterValidator(tuple)]
Labels = Annotated[Names, AfterValidator(config.distinct_labels)]
Percent = Annotated[float, Field(ge=0, le=100)]
Data = SkipValidation[str | Path | Mapping[str, str | Path] | None]
"""A folder, file, hub id or benchmark name; or a folder for each domain."""

_DataArgument = Annotated[
    Data, Flag("DATA", "A folder, manifest, list file, Parquet file, hub data set or benchmark name.")
]
_ModelArgument = Annotated[
    ModelLike, Flag("MODEL", "A hub id, a checkpoint or run folder, or open_clip:ARCHITECTURE/TAG.")
]
_RunArgument = Annotated[SkipValidation[str | Path | Run], Flag("RUN", "A run folder.")]
_Images = Annotated[Paths, Flag("IMAGE...", "Pictures, or folders of them.", "values")]
_Folder = Annotated[str | Path, Flag("FOLDER", "Pictures, at any depth.")]
_Model = Annotated[ModelLike, Flag("MODEL", "The model.")]
_Base = Annotated[
    ModelLike | None, Flag("MODEL", "The model before any takedown. For a run, only if it has moved.")
]
_Device = Annotated[str | None, Flag("DEVICE", "cpu, cuda, cuda:1 or mps. Default: the best present.")]
_Forget = Annotated[Names, Flag.of(SplitSettings, "forget", "NAME[,NAME]", many="names")]
_Unlike = Annotated[Names, Flag("WORDS[,WORDS]", "What the other pictures are.", "names")]
_Seed = Annotated[config.Seed, Flag.of(SplitSettings, "seed", "N")]
_TestPerCell = Annotated[
    PositiveInt | Literal["all"] | None, Flag("N|all", "Test pictures for each class in each domain.")
]
_Templates = Annotated[
    Sequence[str],
    BeforeValidator(lambda value: config.parse_templates(value) if value else ()),
    Flag("TEXT", "A prompt of the ensemble, such as 'a photo of a {}.', or @FILE.", "values", "--template"),
]
_PagePictures = Annotated[bool, Flag(None, "Leave pictures out of the page.", name="--no-pictures")]
_Scheduler = Annotated[str | None, Flag("ADDRESS", "Send the work to this Dask scheduler.")]
_Shard = Annotated[str | None, Flag("I/N", "Do the I-th of N shares, as in a Slurm array.")]
_SPLIT, _ENTANGLEMENT = SplitSettings(), EntanglementSettings()


@dataclass(kw_only=True)
class DataOptions:
    """How to read DATA, for the commands that take it. `data.source.Source` validates these."""

    layout: Annotated[
        str | None, Flag("LEVELS", "What each level of folders holds, as in domain/*/class.", panel="Data")
    ] = None
    class_names: Annotated[str | Path | None, Flag("FILE", "How classes read in prompts.", panel="Data")] = (
        None
    )
    columns: Annotated[
        Mapping[str, str] | None,
        Flag("ROLE=NAME", "The table's column for a role.", "pairs", "--column", "Data"),
    ] = None
    imagenet_classes: Annotated[
        str | None, Flag("all|present", "Which classes compete, where the data has only some.", panel="Data")
    ] = None

    def source_values(self, data: Data) -> dict[str, Any]:
        """Those that were given, with `data`, in the form that `settings.source_of` takes."""
        values = {each.name: getattr(self, each.name) for each in fields(DataOptions)} | {"data": data}
        return {key: value for key, value in values.items() if value}


@dataclass
class Demo:
    """Watch a real model forget line drawings, and get the verdict of its audit."""

    out: Annotated[str | Path, Flag("DIR", "A folder for the pictures and the run.", name="--out")] = (
        "ovdu-demo"
    )
    _: KW_ONLY
    model: _Model = config.DEFAULT_MODEL
    device: _Device = None


@dataclass
class Unlearn(DataOptions):
    """Make a model forget a domain, and write the checkpoint with its evidence."""

    # The function `unlearn` takes any setting as a keyword. These are the ones that have a flag.
    data: _DataArgument = None
    _: KW_ONLY
    out: Annotated[str, Flag("RUN", "The run folder to write: new, or empty.")]
    forget: _Forget = ()
    describe: Annotated[
        Names, Flag("WORDS[,WORDS]", "What the pictures to forget are, if nobody has sorted them.", "names")
    ] = ()
    unlike: _Unlike = config.DEFAULT_UNLIKE
    model: _Model = config.DEFAULT_MODEL
    method: Annotated[
        str,
        Flag(
            "NAME|FILE.py:NAME",
            "gate, distil, tms (the paper's), neggrad-fisher, neggrad, adu, semu, sam or your own.",
        ),
    ] = config.DEFAULT_METHOD
    say: Annotated[str, Flag("TEXT", "What a gated generative model answers about them.")] = (
        config.DEFAULT_SAY
    )
    regions: Annotated[bool, Flag(None, "Have the gate find the domain inside other pictures too.")] = False
    keep: Annotated[Paths, Flag("FOLDER", "Pictures of anything else that must stay.", "values")] = ()
    general: Annotated[Paths, Flag("DATA", "A labelled set to score before and after.", "values")] = ()
    preset: Annotated[
        str | None, Flag("default|paper|plain", "What works, the paper exactly, or its losses alone.")
    ] = None
    epochs: Annotated[int | None, Flag("N", "Passes over the training pictures, in place of steps.")] = None
    select: Annotated[bool, Flag(None, "Choose settings on validation pictures of seen classes.")] = False
    seen_fraction: Annotated[
        float | None, Flag.of(SplitSettings, "seen_fraction", "SHARE", panel="Split")
    ] = None
    seen: Annotated[Names, Flag.of(SplitSettings, "seen", "CLASS,...", many="names", panel="Split")] = ()
    shots: Annotated[int, Flag.of(SplitSettings, "shots", "N", panel="Split")] = _SPLIT.shots
    test_per_cell: _TestPerCell = _SPLIT.test_per_cell
    seed: _Seed = _SPLIT.seed
    templates: _Templates = ()
    settings: Annotated[Any, Flag("KEY=VALUE", "Any other setting.", "pairs", "--set")] = None
    device: _Device = None
    config: Annotated[str | None, Flag("FILE", "Settings in TOML, or a run.json to replay.")] = None


@dataclass
class Sort:
    """Sort a folder of pictures by words, into a manifest and a page to correct it in."""

    folder: _Folder
    _: KW_ONLY
    describe: Annotated[Names, Flag("WORDS[,WORDS]", "What the pictures to forget are.", "names")]
    out: Annotated[str | Path, Flag("DIR", "A folder for manifest.csv and review.html.")]
    unlike: _Unlike = config.DEFAULT_UNLIKE
    model: _Model = config.DEFAULT_MODEL
    device: _Device = None


@dataclass
class Amend:
    """Pin pictures to a side, or lift a gate, in a new run."""

    run: _RunArgument
    _: KW_ONLY
    out: Annotated[str | Path, Flag("RUN2", "The run folder to write: new, or empty.")]
    must_forget: Annotated[Paths, Flag("PATH", "A picture or folder to pin as forgotten.", "values")] = ()
    must_keep: Annotated[Paths, Flag("PATH", "A picture or folder to pin as kept.", "values")] = ()
    failed: Annotated[bool, Flag(None, "Pin what the run's failed checks got wrong.")] = False
    remove: Annotated[str | Sequence[str], Flag("NAME", "A gate to lift.", "values")] = ()
    gate: Annotated[str | None, Flag("NAME", "The gate that takes the pins. Default: the latest.")] = None
    base: _Base = None
    device: _Device = None


@dataclass
class Check:
    """Pass or fail the checkpoint that ships, on your own pictures. Exits with 1 on a fail."""

    model: Annotated[ModelLike, Flag("MODEL", "A run folder, or a checkpoint.")]
    _: KW_ONLY
    must_forget: Annotated[Paths, Flag("PATH...", "Pictures or folders that it must forget.", "values")] = ()
    must_keep: Annotated[Paths, Flag("PATH...", "Pictures or folders that it must keep.", "values")] = ()
    again: Annotated[bool, Flag(None, "Add the paths of the run's earlier checks, with their limits.")] = (
        False
    )
    max_missed: Annotated[Percent, Flag("PERCENT", "The limit for each --must-forget PATH.")] = 5.0
    max_lost: Annotated[Percent, Flag("PERCENT", "The limit for each --must-keep PATH.")] = 1.0
    out: Annotated[str | Path | None, Flag("DIR", "A folder for check.html. Default: the run's.")] = None
    page_pictures: _PagePictures = True
    base: _Base = None
    device: _Device = None


@dataclass
class Audit(DataOptions):
    """Test how deep the forgetting goes, and give a verdict."""

    model: Annotated[
        ModelLike, Flag("RUN|MODEL", "A run folder, or with --base and --forget any edited model.")
    ]
    data: Annotated[Data, Flag("[DATA]", "The pictures. For a run, only if they have moved.")] = None
    _: KW_ONLY
    checks: Annotated[
        Names,
        Flag("NAME,...|all", "Add slow ones: attacks, depth, serving, handling.", "names"),
    ] = ()
    forget: Annotated[
        Names, Flag("NAME[,NAME]", "The forgotten domains. Draws new test pictures.", "names")
    ] = ()
    labels: Annotated[
        Labels,
        Flag("A,B,...", "For data without classes: probe for the base's answers among these.", "names"),
    ] = ()
    general: Annotated[Paths, Flag("DATA", "A labelled set to check for damage.", "values")] = ()
    out: Annotated[
        str | Path | None, Flag("DIR", "A new folder for audit.json and report.html. Default: the run's.")
    ] = None
    page_pictures: _PagePictures = True
    test_per_cell: _TestPerCell = None
    templates: _Templates = ()
    base: _Base = None
    device: _Device = None


@dataclass
class Evaluate(DataOptions):
    """Score a model's zero-shot accuracy. A run on its own data is scored on its test pictures."""

    model: _ModelArgument
    data: _DataArgument = None
    _: KW_ONLY
    forget: _Forget = ()
    test_per_cell: _TestPerCell = "all"
    seed: _Seed = _SPLIT.seed
    templates: _Templates = ()
    device: _Device = None


@dataclass
class Predict:
    """Say what a model calls each picture, or where a detector draws boxes."""

    model: _ModelArgument
    images: _Images
    _: KW_ONLY
    labels: Annotated[Labels, Flag("A,B,...", "The labels to choose among, or @FILE.", "names")]
    templates: _Templates = ()
    min_score: Annotated[
        Annotated[float, Field(ge=0, le=1)] | None,
        Flag("SCORE", f"The lowest score of a detector's box. Default: {config.MIN_BOX_SCORE}."),
    ] = None
    device: _Device = None


@dataclass
class Ask:
    """Ask a generative model about each picture."""

    model: _ModelArgument
    images: _Images
    _: KW_ONLY
    question: Annotated[str, Flag("TEXT", "What to ask about each picture.")]
    max_tokens: Annotated[PositiveInt, Flag("N", "The longest answer.")] = config.LONGEST_ANSWER
    device: _Device = None


@dataclass
class Scan:
    """List how far the edit moves each picture's embedding, and mark those that it forgets."""

    run: _RunArgument
    folder: _Folder
    _: KW_ONLY
    out: Annotated[
        str | Path | None, Flag("FILE.csv", "Write the rows there. The same command goes on from that file.")
    ] = None
    scheduler: _Scheduler = None
    shard: _Shard = None
    base: _Base = None
    device: _Device = None


@dataclass
class Export:
    """Rebuild a run's checkpoint from its edit."""

    run: _RunArgument
    data: Annotated[Data, Flag("[DATA]", "Where the run's data is now, if it has moved.")] = None
    _: KW_ONLY
    dtype: Annotated[
        str | None, Flag("float32|float16|bfloat16", "Save in this type, and score the saved file.")
    ] = None
    out: Annotated[str | Path | None, Flag("DIR", "A new folder, in place of the run's model/.")] = None
    base: _Base = None
    device: _Device = None


@dataclass
class Entanglement(DataOptions):
    """Measure how far the forget and retain domains share their subspaces, layer by layer."""

    data: _DataArgument = None
    _: KW_ONLY
    forget: _Forget = ()
    model: _Model = config.DEFAULT_MODEL
    out: Annotated[str | Path | None, Flag("DIR", "A folder for the plots and the JSON.")] = None
    pictures: Annotated[int, Flag.of(EntanglementSettings, "pictures", "N")] = _ENTANGLEMENT.pictures
    rank: Annotated[int, Flag.of(EntanglementSettings, "rank", "N")] = _ENTANGLEMENT.rank
    centre: Annotated[bool, Flag.of(EntanglementSettings, "centre", None)] = _ENTANGLEMENT.centre
    seed: _Seed = _ENTANGLEMENT.seed
    device: _Device = None


@dataclass
class Inspect(DataOptions):
    """Count the pictures of each domain and class, and find gaps, duplicates and unreadable files."""

    data: _DataArgument = None


@dataclass
class Sweep:
    """Run every job of a plan that is not finished yet."""

    plan: Annotated[
        SkipValidation[str | Path | Mapping[str, Any]],
        Flag("PLAN.toml", "The plan. ovdu plan prints one to edit."),
    ]
    _: KW_ONLY
    out: Annotated[str | Path, Flag("SWEEP", "The sweep folder: new, empty, or one to resume.")]
    scheduler: _Scheduler = None
    shard: _Shard = None
    dry_run: Annotated[
        bool, Flag(None, "Check the plan, its models and its data, and estimate the work.")
    ] = False
    device: _Device = None


@dataclass
class Report:
    """Write the tables, plots and page of sweeps, or a run's page again."""

    folders: Annotated[Paths, Flag("RUN|SWEEP...", "Sweeps to merge, or runs.", "values")]
    _: KW_ONLY
    out: Annotated[
        str | None, Flag("DIR", "For sweeps. Default: SWEEP/report for one, and ./report for several.")
    ] = None
    base: _Base = None
    device: _Device = None
