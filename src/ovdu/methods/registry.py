"""Finding a method by its name, or as `FILE.py:NAME`."""

import hashlib
import importlib
import inspect
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdu.config import MethodSettings
from ovdu.errors import OvduError, unknown
from ovdu.examples import Examples
from ovdu.files import read_text
from ovdu.models.edit import Edit
from ovdu.models.model import Model

MethodFunction = Callable[[Model, Examples, Examples, Any], Edit]

_BUILT_IN_MODULES = {
    "tms": "training.tms",
    "gate": "gate.method",
    "distil": "distil.method",
    "neggrad": "training.tms",
    "neggrad-fisher": "training.tms",
    "adu": "training.adu",
    "semu": "training.semu",
    "sam": "training.sam",
}


@dataclass(frozen=True)
class Method:
    name: str
    function: MethodFunction
    settings: type[MethodSettings]
    source_sha256: str | None = None
    """The hash of a user's file, so that a sweep knows when to rerun its jobs."""

    def __call__(self, model: Model, train: Examples, validation: Examples, settings: MethodSettings) -> Edit:
        edit = self.function(model, train, validation, settings)
        if not isinstance(edit, Edit):
            raise OvduError(f"The method {self.name} returned {type(edit).__name__}. It must return an Edit.")
        return edit


def is_built_in(name: str) -> bool:
    return _spelling(name) in _BUILT_IN_MODULES


def find_method(method: str | MethodFunction) -> Method:
    """The annotation of a method's fourth parameter is the class of its settings."""
    if callable(method):
        return _describe(getattr(method, "__name__", "method"), method)
    if is_built_in(method):
        name = _spelling(method)
        module = importlib.import_module(f"ovdu.methods.{_BUILT_IN_MODULES[name]}")
        return _describe(name, getattr(module, name.replace("-", "_")))
    file, _, name = method.rpartition(":")
    if not file.endswith(".py"):
        raise OvduError(f"{unknown('method', method, _BUILT_IN_MODULES)} Your own is given as FILE.py:NAME.")
    return _from_file(Path(file).expanduser().absolute(), name)


def _spelling(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _from_file(path: Path, name: str) -> Method:
    source = read_text(path)
    sha256 = hashlib.sha256(source.encode()).hexdigest()
    # Run the very text that was hashed. importlib's bytecode cache can miss an edit made within a second.
    module = sys.modules[f"ovdu_method_{sha256}"] = types.ModuleType(f"ovdu_method_{sha256}")
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise OvduError(f"Cannot import {path}: {type(error).__name__}: {error}. Fix the file.") from error
    functions = [
        key
        for key, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__
    ]
    if not callable(getattr(module, name, None)):
        raise unknown(f"function of {path.name}", name, functions)
    return _describe(f"{path}:{name}", getattr(module, name), sha256)


def _describe(name: str, function: MethodFunction, sha256: str | None = None) -> Method:
    try:
        signature = inspect.signature(function, eval_str=True)
    except Exception as error:  # an annotation in quotes may hold any expression
        raise OvduError(f"Cannot read the signature of {name}: {error}. Fix the function.") from error
    try:
        *_, last = signature.bind("model", "train", "validation", "settings").arguments
    except TypeError as error:
        raise OvduError(
            f"The method {name} must take four arguments: (model, train, validation, settings)."
        ) from error
    annotation = signature.parameters[last].annotation
    if annotation is inspect.Parameter.empty:
        annotation = MethodSettings
    if not (isinstance(annotation, type) and issubclass(annotation, MethodSettings)):
        raise OvduError(
            f"Annotate the last argument of {name} with a subclass of ovdu.methods.MethodSettings."
        )
    return Method(name, function, annotation, sha256)
