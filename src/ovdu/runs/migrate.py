"""From the JSON that any release stored to today's. Nothing behind this door knows a version."""

from typing import Any

Json = dict[str, Any]

_TRAININGS = ("tms", "neggrad", "neggrad-fisher", "semu", "sam")
_EARLIER_DEFAULTS: dict[str, Json] = {
    "gate": {"site": "pool"},
    "adu": {"pool_prompts": False},
    **{method: {"token_sample": None, "token_noise": 0.0} for method in _TRAININGS},
}
"""What each method did before it had these settings, where today's default does otherwise."""


def migrate(record: Json) -> Json:
    """The content of a `run.json`."""
    settings = record["settings"]
    return record | {
        "settings": migrate_run_settings(settings),
        "method_settings": migrate_method_settings(settings["method"], record["method_settings"]),
    }


def migrate_run_settings(stored: Json) -> Json:
    """Other keys pass through, here and below, because a sweep stores all of a job's settings together."""
    return {"hold_out_classes": False} | stored


def migrate_method_settings(method: str, stored: Json) -> Json:
    return _EARLIER_DEFAULTS.get(method, {}) | stored
