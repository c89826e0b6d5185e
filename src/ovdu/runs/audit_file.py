"""`audit.json`: the last audit of the model in a folder."""

from pathlib import Path

from pydantic import ValidationError

from ovdu.audit.results import FORMAT_VERSION, Audit
from ovdu.errors import OvduError
from ovdu.files import read_json, require_known_version, write_json

AUDIT = "audit.json"


def read_audit(folder: Path) -> Audit | None:
    """None where the folder has not been audited."""
    path = folder / AUDIT
    if not path.is_file():
        return None
    content = read_json(path)
    require_known_version(
        path, content.get("format_version") if isinstance(content, dict) else None, FORMAT_VERSION
    )
    try:
        return Audit.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise OvduError(f"{path} is damaged at '{place}': {problem['msg']}. Run ovdu audit again.") from error


def write_audit(folder: Path, audit: Audit) -> None:
    write_json(folder / AUDIT, audit.model_dump(mode="json"))
