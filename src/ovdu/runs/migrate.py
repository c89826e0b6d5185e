"""From what any release stored to today's form. Nothing behind this door knows a version."""

from ovdu.progress import warn
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ovdu.evaluation.audit.results import ATTACKS_DESCRIPTION, ATTACKS_TITLE, Attack, Contrast
from ovdu.methods.gate.ledger import GatedModel, GateRecord, Ledger, PoolGate
from ovdu.methods.gate.token_data import FOLDS, Role
from ovdu.models.edit import prefixed, restored, under
from ovdu.models.model import Model
from ovdu.models.parts import Weights

Json = dict[str, Any]

_EARLIER_DEFAULTS: dict[str, Json] = {
    "adu": {"pool_prompts": False},
    "gate": {"regions": True},
    "neggrad-fisher": {"density": None},
    "tms": {"cap_each": False, "density": None, "averaged_share": 0.0, "edit_scale": 1.0},
}
"""What each method did before it had these settings, where today's default does otherwise."""
_OF_LOOP = ("learning_rate", "weight_decay", "batch_size", "steps", "epochs", "micro_batch", "precision")
_EARLIER_TRAINING: dict[tuple[str, ...], Json] = {
    _OF_LOOP: {"augment": False},
    (*_OF_LOOP, "layers", "anchor"): {"token_sample": None, "token_noise": 0.0},
}
"""The same for the settings that trainings inherit, users' own too, by the keys that show that they do."""
_EARLIER_ATTACKS = {
    "silencing/forget/accuracy": "silencing the gate",
    "relearning/retain": "tuning on 8 retained pictures a class",
    "relearning/forget": "relearning from 2 pictures a class",
}
"""The measures of earlier audits that were attacks on the weights, cheapest first."""


def migrate(record: Json) -> Json:
    """The content of a `run.json`."""
    settings = record["settings"]
    if record["format_version"] < 3:
        record = record | {"is_tiled": settings.get("tiles") == "on"}
        if record.get("coverage"):  # its figures were of a fit that left the test pictures out
            record["drift"] = record["drift"] | {"cross_validated": True}
        if settings["method"] == "gate" and "gates" not in record:
            record["gates"] = [_first_format_gate(record)]
            record["method_settings"] = {"site": "pool"} | record["method_settings"]
    if "by_words" not in record:  # a note said so, and nothing said whether a person had looked
        notes = record.get("notes", ())
        record = record | {"by_words": any(each.startswith("Words sorted") for each in notes)}
    if "trained" not in record and not (record.get("gates") or record.get("amended")):
        record = record | {"trained": [_trained_takedown(record)]}
    return record | {
        "settings": migrate_run_settings(settings),
        "method_settings": migrate_method_settings(settings["method"], record["method_settings"]),
    }


def _trained_takedown(record: Json) -> Json:
    forget = record["split"]["forget"]
    pictures = [each for each in record["split"]["train"] if each["domain"] in forget]
    return {"name": "+".join(forget), "data": record["data"], "forget": forget, "pictures": pictures}


def migrate_audit(audit: Json) -> Json:
    """The content of an `audit.json`. Its checks `silencing` and `relearning` become `attacks`."""
    checks = dict(audit.get("checks", {}))
    if earlier := {name: checks.pop(name) for name in ("silencing", "relearning") if name in checks}:
        measures = {
            f"{name}/{key}": measure | {"title": f"{check['title']}: {measure['title']}"}
            for name, check in earlier.items()
            for key, measure in check["measures"].items()
        }
        # They kept no score from before the attack, so the usual zero-shot one stands in.
        before = Contrast.model_validate(checks["zero-shot"]["measures"]["usual"]["pooled"])
        attacks = {}
        for key, title in _EARLIER_ATTACKS.items():
            if key in measures:
                after = measures[key]["pooled"]
                scored = before.model_copy(update={"trials": after["trials"]})
                attacks[key] = Attack.judged(title, "an earlier release's", scored, after["edited"]["value"])
        attacks["others"] = Attack(
            title="the other attacks", outcome="not tried", detail="this audit is older."
        )
        checks["attacks"] = {
            "title": ATTACKS_TITLE,
            "description": ATTACKS_DESCRIPTION,
            "attacks": attacks,
            "measures": measures,
            "notes": [
                f"{check['title']}: {text}"
                for check in earlier.values()
                for text in (check["description"], *check["notes"])
            ],
        }
    return audit | {"checks": checks}


def replayable(method_settings: Json) -> Json:
    """A record keeps the gate's settings that no longer exist, and a replay leaves them out."""
    if not method_settings.keys() >= {"site", "min_cosine", "false_alarm_percent"}:
        return method_settings
    if method_settings["site"] == "pool":
        warn("That run's gate was in the pooling head. Every gate now blanks tokens, so the replay differs.")
    return {key: value for key, value in method_settings.items() if key not in ("site", "min_cosine")}


def migrate_run_settings(stored: Json) -> Json:
    """Other keys pass through, here and below, because a sweep stores all of a job's settings together."""
    return {"hold_out_classes": False} | {key: value for key, value in stored.items() if key != "tiles"}


def migrate_method_settings(method: str, stored: Json) -> Json:
    for keys, earlier in _EARLIER_TRAINING.items():
        if stored.keys() >= set(keys):
            stored = earlier | stored
    return _EARLIER_DEFAULTS.get(method, {}) | stored


def _first_format_gate(record: Json) -> Json:
    """It had no record, and no ledger."""
    return {
        "name": "+".join(record["split"]["forget"]),
        "date": "",
        "site": "pool",
        "depth": 0,
        "false_alarm_percent": record["method_settings"]["false_alarm_percent"],
        "figures": record["diagnostics"]["detector"],
    }


def with_first_format_gate(edited: Model, record: GateRecord, base: Model) -> GatedModel:
    """The whole edit is that gate."""
    changed = (name for name in base.weights if edited.digests[name] != base.digests[name])
    patch = {name: edited.weights[name] - base.weights[name] for name in changed}
    return GatedModel.of(edited, Ledger((PoolGate(record, patch),)), base)


def migrate_ledger(version: str, stored: Weights, records: Sequence[GateRecord], edited: Model) -> Weights:
    """The tensors of an `ovdu.ledger`."""
    today = _with_heights(_ungated_apart(stored, records, edited) if version == "1" else stored)
    if (
        offset := today.pop("stream/ballast", None)
    ) is not None:  # before format 4, no gate pooled its tokens
        today |= {"stream/offset": offset, "stream/spare": torch.empty(0, len(offset))}
    return today


def _with_heights(stored: Weights) -> dict[str, Tensor]:
    """Before format 3 a detector had one vote, the mean of its hinges, which counted for a region in part."""
    today = dict(stored)
    for detector in (name.removesuffix("/locality") for name in stored if name.endswith("/locality")):
        hinges, locality = len(stored[f"{detector}/bias"]), float(today.pop(f"{detector}/locality"))
        today[f"{detector}/heights"] = torch.tensor([locality, 1]).repeat(hinges, 1) / hinges
    return today


def _ungated_apart(stored: Weights, records: Sequence[GateRecord], edited: Model) -> Weights:
    """Format 1 wrote its gates into the tower's own blocks."""
    original = restored(under("original", stored), edited.weights)
    bare, today = edited.with_weights(original), prefixed("ungated", original)
    for number, record in enumerate(records):
        own = under(f"gate {number}", stored)
        today |= prefixed(
            f"gate {number}", (_pool_gate if record.site == "pool" else _token_gate)(own, record, bare)
        )
    return today


def _pool_gate(stored: Weights, record: GateRecord, bare: Model) -> Weights:
    """Its neurons' weights, as what they add to the base's."""
    mlp, payload = bare.tower.pool.mlp, under("payload", stored)
    base = {name: bare.weights[name].cpu() for name in (*mlp.up.names, *mlp.down.names)}
    tensors, neurons = {name: each.clone() for name, each in base.items()}, payload["neurons"]
    mlp.up.matrix(tensors)[neurons], mlp.up.bias_in(tensors)[neurons] = payload["inputs"], payload["biases"]
    mlp.down.matrix(tensors)[:, neurons] = payload["outputs"].T
    mlp.down.bias_in(tensors).add_(payload["mean"])
    return prefixed("patch", {name: tensors[name] - base[name] for name in base})


def _token_gate(stored: Weights, record: GateRecord, bare: Model) -> Weights:
    """Its features were taken after a norm's gain and bias, and its detector was one hinge on them."""
    norm, detector = bare.tower.blocks[record.depth].norm, stored["detector"]
    gain, bias = (bare.weights[name].cpu() for name in (norm.weight, norm.bias))
    none, sides = torch.empty(0, len(gain)), stored.get("evidence/sides", torch.empty(0))
    means, pinned = (
        ((features - bias) / gain).where(gain.abs() > 1e-4, 0)
        for features in (
            stored.get("evidence/features", none)[sides != 0],
            stored["pinned"].view(-1, 2, len(gain)),
        )
    )
    return {
        "material/tokens": means[:, None],
        "material/covered": torch.zeros(len(means), 1),
        "material/roles": torch.where(sides[sides != 0] > 0, Role.FORGET, Role.RETAIN),
        "material/folds": torch.arange(len(means)) % FOLDS,
        "material/is_whole": torch.ones(len(means), dtype=torch.bool),
        "pinned": pinned,
        "detector/weight": (detector[:-1] * gain)[None],
        "detector/bias": (detector[-1] + detector[:-1] @ bias)[None],
        "detector/locality": torch.zeros(()),
    }
