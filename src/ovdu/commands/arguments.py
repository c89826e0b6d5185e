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
    Data, Flag("DATA", "Read this folder, manifest, list file, Parquet file, hub data set or benchmark.")
]
_ModelArgument = Annotated[
    ModelLike, Flag("MODEL", "Load this hub id, checkpoint, run folder or open_clip:ARCHITECTURE/TAG.")
]
_RunArgument = Annotated[SkipValidation[str | Path | Run], Flag("RUN", "Open this run folder.")]
_Images = Annotated[Paths, Flag("IMAGE...", "Read these pictures or folders.", "values")]
_Folder = Annotated[str | Path, Flag("FOLDER", "Read the pictures here, at any depth.")]
_Model = Annotated[ModelLike, Flag("MODEL", "Use this model.")]
_Base = Annotated[
    ModelLike | None, Flag("MODEL", "Name the original model. A run needs this only if it has moved.")
]
_Device = Annotated[
    str | None, Flag("DEVICE", "Run on cpu, cuda, cuda:1 or mps. The default is the best present.")
]
_Forget = Annotated[Names, Flag.of(SplitSettings, "forget", "NAME[,NAME]", many="names")]
_Unlike = Annotated[Names, Flag("WORDS[,WORDS]", "Describe the pictures to retain.", "names")]
_Seed = Annotated[config.Seed, Flag.of(SplitSettings, "seed", "N")]
_TestPerCell = Annotated[
    PositiveInt | Literal["all"] | None,
    Flag("N|all", "Test on this many pictures of each class in each domain."),
]
_Templates = Annotated[
    Sequence[str],
    BeforeValidator(lambda value: config.parse_templates(value) if value else ()),
    Flag("TEXT", "Score with this prompt, such as 'a photo of a {}.', or @FILE.", "values", "--template"),
]
_PagePictures = Annotated[bool, Flag(None, "Leave pictures out of the page.", name="--no-pictures")]
_Scheduler = Annotated[str | None, Flag("ADDRESS", "Send the work to this Dask scheduler.")]
_Shard = Annotated[str | None, Flag("I/N", "Do the I-th of N shares, as in a Slurm array.")]
_SPLIT, _ENTANGLEMENT = SplitSettings(), EntanglementSettings()


@dataclass(kw_only=True)
class DataOptions:
    """How to read DATA, for the commands that take it. `data.source.Source` validates these."""

    layout: Annotated[
        str | None, Flag("LEVELS", "Name each level of folders, as in domain/*/class.", panel="Data")
    ] = None
    class_names: Annotated[
        str | Path | None, Flag("FILE", "Reword the classes for prompts.", panel="Data")
    ] = None
    columns: Annotated[
        Mapping[str, str] | None,
        Flag("ROLE=NAME", "Read a role from this column.", "pairs", "--column", "Data"),
    ] = None
    imagenet_classes: Annotated[
        str | None, Flag("all|present", "Choose which ImageNet classes compete.", panel="Data")
    ] = None

    def source_values(self, data: Data) -> dict[str, Any]:
        """Those that were given, with `data`, in the form that `settings.source_of` takes."""
        values = {each.name: getattr(self, each.name) for each in fields(DataOptions)} | {"data": data}
        return {key: value for key, value in values.items() if value}


@dataclass
class Demo:
    """Watch a real model forget line drawings, and get the verdict of its audit."""

    out: Annotated[str | Path, Flag("DIR", "Write the pictures and the run here.", name="--out")] = (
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
    out: Annotated[str, Flag("RUN", "Write the run to this new or empty folder.")]
    forget: _Forget = ()
    describe: Annotated[Names, Flag("WORDS[,WORDS]", "Describe the pictures to forget.", "names")] = ()
    unlike: _Unlike = config.DEFAULT_UNLIKE
    model: _Model = config.DEFAULT_MODEL
    method: Annotated[
        str,
        Flag(
            "NAME|FILE.py:NAME",
            "Use gate, distil, tms (the paper's), neggrad-fisher, neggrad, adu, semu, sam or your own.",
        ),
    ] = config.DEFAULT_METHOD
    say: Annotated[str, Flag("TEXT", "A gated generative VLM answers this about them.")] = config.DEFAULT_SAY
    regions: Annotated[bool, Flag(None, "Have the gate find the domain inside other pictures too.")] = False
    keep: Annotated[Paths, Flag("FOLDER", "Retain pictures like these too.", "values")] = ()
    general: Annotated[Paths, Flag("DATA", "Score this labelled set before and after.", "values")] = ()
    preset: Annotated[
        str | None, Flag("default|paper|plain", "Train with our recipe, the paper's, or its losses alone.")
    ] = None
    epochs: Annotated[int | None, Flag("N", "Train for this many epochs, in place of steps.")] = None
    select: Annotated[bool, Flag(None, "Choose settings on validation pictures of seen classes.")] = False
    seen_fraction: Annotated[
        float | None, Flag.of(SplitSettings, "seen_fraction", "SHARE", panel="Split")
    ] = None
    seen: Annotated[Names, Flag.of(SplitSettings, "seen", "CLASS,...", many="names", panel="Split")] = ()
    shots: Annotated[int, Flag.of(SplitSettings, "shots", "N", panel="Split")] = _SPLIT.shots
    test_per_cell: _TestPerCell = _SPLIT.test_per_cell
    seed: _Seed = _SPLIT.seed
    templates: _Templates = ()
    settings: Annotated[Any, Flag("KEY=VALUE", "Give any other setting.", "pairs", "--set")] = None
    device: _Device = None
    config: Annotated[str | None, Flag("FILE", "Read settings from TOML, or replay a run.json.")] = None


@dataclass
class Sort:
    """Sort a folder of pictures by words, into a manifest and a page to correct it in."""

    folder: _Folder
    _: KW_ONLY
    describe: Annotated[Names, Flag("WORDS[,WORDS]", "Describe the pictures to forget.", "names")]
    out: Annotated[str | Path, Flag("DIR", "Write manifest.csv and review.html here.")]
    unlike: _Unlike = config.DEFAULT_UNLIKE
    model: _Model = config.DEFAULT_MODEL
    device: _Device = None


@dataclass
class Amend:
    """Pin pictures to a side, or lift a gate, in a new run."""

    run: _RunArgument
    _: KW_ONLY
    out: Annotated[str | Path, Flag("RUN2", "Write the run to this new or empty folder.")]
    must_forget: Annotated[Paths, Flag("PATH", "Pin this picture or folder as forgotten.", "values")] = ()
    must_keep: Annotated[Paths, Flag("PATH", "Pin this picture or folder as kept.", "values")] = ()
    failed: Annotated[bool, Flag(None, "Pin what the run's failed checks got wrong.")] = False
    remove: Annotated[str | Sequence[str], Flag("NAME", "Lift this gate.", "values")] = ()
    gate: Annotated[str | None, Flag("NAME", "Give the pins to this gate, and not the latest.")] = None
    base: _Base = None
    device: _Device = None


@dataclass
class Check:
    """Pass or fail the checkpoint that ships, on your own pictures. A failure exits with 1."""

    model: Annotated[ModelLike, Flag("MODEL", "Check this run folder or checkpoint.")]
    _: KW_ONLY
    must_forget: Annotated[Paths, Flag("PATH...", "It must forget these pictures or folders.", "values")] = ()
    must_keep: Annotated[Paths, Flag("PATH...", "It must keep these pictures or folders.", "values")] = ()
    again: Annotated[bool, Flag(None, "Add the paths of the run's earlier checks, with their limits.")] = (
        False
    )
    max_missed: Annotated[Percent, Flag("PERCENT", "Fail a PATH if more of it is missed.")] = 5.0
    max_lost: Annotated[Percent, Flag("PERCENT", "Fail a PATH if more of it is lost.")] = 1.0
    out: Annotated[str | Path | None, Flag("DIR", "Write check.html here, and not in the run.")] = None
    page_pictures: _PagePictures = True
    base: _Base = None
    device: _Device = None


@dataclass
class Audit(DataOptions):
    """Test how deep the forgetting goes, and give a verdict."""

    model: Annotated[
        ModelLike, Flag("RUN|MODEL", "Audit this run or, with --base and --forget, any edited model.")
    ]
    data: Annotated[Data, Flag("[DATA]", "Name the data. A run needs this only if it has moved.")] = None
    _: KW_ONLY
    checks: Annotated[
        Names,
        Flag("NAME,...|all", "Add the slow checks: attacks, depth, serving or handling.", "names"),
    ] = ()
    forget: Annotated[
        Names, Flag("NAME[,NAME]", "Name the forgotten domains, and draw new test pictures.", "names")
    ] = ()
    labels: Annotated[
        Labels,
        Flag("A,B,...", "Without classes, probe for the base's answers among these.", "names"),
    ] = ()
    general: Annotated[Paths, Flag("DATA", "Score this labelled set before and after.", "values")] = ()
    out: Annotated[
        str | Path | None, Flag("DIR", "Write the audit to this new folder, and not in the run.")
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
    labels: Annotated[Labels, Flag("A,B,...", "Choose among these labels, or those of @FILE.", "names")]
    templates: _Templates = ()
    min_score: Annotated[
        Annotated[float, Field(ge=0, le=1)] | None,
        Flag("SCORE", f"Drop boxes under this score. The default is {config.MIN_BOX_SCORE}."),
    ] = None
    device: _Device = None


@dataclass
class Ask:
    """Ask a generative VLM about each picture."""

    model: _ModelArgument
    images: _Images
    _: KW_ONLY
    question: Annotated[str, Flag("TEXT", "Ask this about each picture.")]
    max_tokens: Annotated[PositiveInt, Flag("N", "End an answer after this many tokens.")] = (
        config.LONGEST_ANSWER
    )
    device: _Device = None


@dataclass
class Scan:
    """List how far the edit moves each picture's embedding, and mark those that it forgets."""

    run: _RunArgument
    folder: _Folder
    _: KW_ONLY
    out: Annotated[str | Path | None, Flag("FILE.csv", "Write the rows here, or resume from this file.")] = (
        None
    )
    scheduler: _Scheduler = None
    shard: _Shard = None
    base: _Base = None
    device: _Device = None


@dataclass
class Export:
    """Rebuild a run's checkpoint from its edit."""

    run: _RunArgument
    data: Annotated[Data, Flag("[DATA]", "Name the data. A run needs this only if it has moved.")] = None
    _: KW_ONLY
    dtype: Annotated[
        str | None, Flag("float32|float16|bfloat16", "Save in this type, and score the saved file.")
    ] = None
    out: Annotated[str | Path | None, Flag("DIR", "Write to this new folder, and not to model/.")] = None
    base: _Base = None
    device: _Device = None


@dataclass
class Entanglement(DataOptions):
    """Measure how far the forget and retain domains share their subspaces, layer by layer."""

    data: _DataArgument = None
    _: KW_ONLY
    forget: _Forget = ()
    model: _Model = config.DEFAULT_MODEL
    out: Annotated[str | Path | None, Flag("DIR", "Write the plots and the JSON here.")] = None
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
        Flag("PLAN.toml", "Run this plan, such as one from ovdu plan."),
    ]
    _: KW_ONLY
    out: Annotated[str | Path, Flag("SWEEP", "Start or resume the sweep in this folder.")]
    scheduler: _Scheduler = None
    shard: _Shard = None
    dry_run: Annotated[
        bool, Flag(None, "Check the plan, its models and its data, and estimate the work.")
    ] = False
    device: _Device = None


@dataclass
class Report:
    """Write the tables, plots and page of sweeps, or a run's page again."""

    folders: Annotated[Paths, Flag("RUN|SWEEP...", "Report on these runs, or merge these sweeps.", "values")]
    _: KW_ONLY
    out: Annotated[
        str | None, Flag("DIR", "Write here, and not to SWEEP/report (./report for several sweeps).")
    ] = None
    base: _Base = None
    device: _Device = None
