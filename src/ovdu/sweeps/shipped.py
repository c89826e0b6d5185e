"""The plans for the paper's tables and figures, which ship in the package."""

import tomllib

from jinja2 import Environment, PackageLoader

from ovdu.errors import unknown
from ovdu.names import name_key

_SUFFIX = ".toml.jinja"
_templates = Environment(loader=PackageLoader("ovdu.sweeps", "plans"), trim_blocks=True)
_NAMES = [file.removesuffix(_SUFFIX) for file in _templates.list_templates() if not file.startswith("_")]


def plan(name: str) -> str:
    """The TOML text of a shipped plan, such as `table1`, to save and edit."""
    key = name_key(name.replace("-", "")).removesuffix(".toml")
    if key not in _NAMES:
        raise unknown("plan", name, _NAMES)
    usage = f"# ovdu plan {key} > {key}.toml\n# ovdu sweep {key}.toml --out sweeps/{key} --dry-run"
    shared = _templates.get_template(f"_shared{_SUFFIX}").module
    return f"{usage}\n{_templates.get_template(key + _SUFFIX).render(shared=shared)}\n"


def plan_titles() -> dict[str, str]:
    return {name: tomllib.loads(plan(name))["title"] for name in _NAMES}
