"""Reading `presets.toml`."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from ovdu.config import unset_if_none

PRESETS = tomllib.loads(files(__package__).joinpath("presets.toml").read_text(encoding="utf-8"))


def preset(name: str, *tables: str) -> Mapping[str, Any]:
    """What the preset changes in every training, and then what these tables of it do."""
    changes = (PRESETS[name][table] for table in ("training", *tables))
    return {key: unset_if_none(value) for table in changes for key, value in table.items()}
