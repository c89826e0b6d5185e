"""The plans for the paper's tables and figures, which ship in the package."""

import tomllib
from importlib import resources

from ovdu.errors import unknown
from ovdu.names import name_key


def plan(name: str) -> str:
    """The TOML text of a shipped plan, such as `table1`, to save and edit."""
    texts = _texts()
    key = name_key(name.replace("-", "")).removesuffix(".toml")
    if key not in texts:
        raise unknown("plan", name, texts)
    return texts[key]


def plan_titles() -> dict[str, str]:
    return {name: tomllib.loads(text)["title"] for name, text in _texts().items()}


def _texts() -> dict[str, str]:
    files = sorted((resources.files("ovdu.sweeps") / "plans").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".toml"): file.read_text(encoding="utf-8") for file in files}
