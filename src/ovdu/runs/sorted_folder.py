"""What `sort` writes: a manifest and its review page."""

import hashlib
import itertools
import json
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ovdu.config import DEFAULT_MODEL
from ovdu.domain.manifest import manifest_text
from ovdu.domain.piles import Heap
from ovdu.domain.words import Words
from ovdu.errors import OvduError
from ovdu.files import leftovers, remove, write_together
from ovdu.models.loading import IN_MEMORY
from ovdu.report.review_page import render_review_page
from ovdu.runs.folder import MANIFEST, REVIEW, is_as_sorted, refuse_other_files, writing_to
from ovdu.settings import without_source

_FLAGS = ("model", "method", "forget", "keep", "general", "say", "device")


def require_replaceable(folder: Path) -> None:
    """A new folder, or an earlier sort whose manifest nobody has corrected."""
    with writing_to(folder):
        refuse_other_files(folder, {MANIFEST, REVIEW, *(path.name for path in leftovers(folder))})
        if not is_as_sorted(folder):
            changed = folder / (MANIFEST if (folder / MANIFEST).exists() else REVIEW)
            raise OvduError(
                f"{changed} was changed after it was written, and sorting again would lose that. "
                "Choose another --out."
            )


def write_sorted(folder: Path, heap: Heap, given: Mapping[str, Any]) -> None:
    """`given` are the user's settings, which the page obeys and its command repeats."""
    manifest = manifest_text(heap).encode()
    sha256, with_pictures = hashlib.sha256(manifest).hexdigest(), given.get("page_pictures", True)
    page = render_review_page(heap, folder, sha256, unlearn_flags(given), with_pictures=with_pictures)
    with writing_to(folder):
        remove(*leftovers(folder, MANIFEST), *leftovers(folder, REVIEW))
        write_together({folder / MANIFEST: manifest, folder / REVIEW: page})


def write_beside(run: Path, heap: Heap, given: Mapping[str, Any]) -> Path:
    """The sort of a run that fails, and so leaves nothing itself. Returns the page."""
    for number in itertools.count(1):
        folder = run.with_name(f"{run.name}-review{number if number > 1 else ''}")
        with suppress(OvduError):
            if os.path.lexists(folder):
                require_replaceable(folder)
            break
    write_sorted(folder, heap, given)
    return folder / REVIEW


def unlearn_flags(given: Mapping[str, Any]) -> str:
    """What follows `ovdu unlearn MANIFEST`: each `given` setting that the manifest does not hold itself."""
    settings = {key: value for key, value in without_source(given).items() if key not in Words.model_fields}
    if settings.get("model") == IN_MEMORY:  # the command must fail until the user names it
        settings["model"] = "MODEL"
    elif settings.get("model") == DEFAULT_MODEL:
        del settings["model"]
    return shlex.join([*(word for item in settings.items() for word in _typed(*item)), "--out", "RUN"])


def _typed(key: str, value: Any) -> list[str]:
    """`--set` can say any setting, so a flag of its own is used only where that reads the value as it is."""
    if key in _FLAGS and isinstance(value, str):
        return [f"--{key}", value]
    if key in _FLAGS and value and not any("," in each or each.startswith("@") for each in value):
        return [word for each in value for word in (f"--{key}", each)]
    as_toml = json.dumps(to_jsonable_python(value), ensure_ascii=False, separators=(", ", " = "))
    return ["--set", f"{key}={'none' if value is None else value if isinstance(value, str) else as_toml}"]
