"""Converts what any release stored to today's form. No other module knows about earlier versions."""

from collections.abc import Sequence
from typing import Any

import torch

from ovdu.evaluation.audit.results import ATTACKS_DESCRIPTION, ATTACKS_TITLE, Attack, Contrast
from ovdu.methods.gate.ledger import GatedModel, GateRecord, Ledger, PoolGate, ledger_of
from ovdu.methods.gate.token_data import FOLDS, Role
from ovdu.models.edit import prefixed, restored, under
from ovdu.models.model import Model
from ovdu.models.parts import Weights
from ovdu.progress import warn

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
"""The same for the base classes of trainings, which users' methods inherit too. Their keys identify them."""
_EARLIER_ATTACKS = {
    "silencing/forget/accuracy": "silencing the gate",
    "relearning/retain": "tuning on 8 retained pictures a class",
    "relearning/forget": "relearning from 2 pictures a class",
}
"""The measures of earlier audits that were attacks on the weights, cheapest first."""


def migrate(record: Json) -> Json:
    """The content of a `run.json`, as today's release would have written it."""
    settings = record["settings"]
    if record["format_version"] < 3:
        record = record | {"is_tiled": settings.get("tiles") == "on"}
        if record.get("coverage"):  # its figures came from a fit that left the test pictures out
            record["drift"] = record["drift"] | {"cross_validated": True}
        if settings["method"] == "gate" and "gates" not in record:
            record["gates"] = [_first_format_gate(record)]
            record["method_settings"] = {"site": "pool"} | record["method_settings"]
    if "by_words" not in record:  # only a note recorded this, and nothing recorded a review
        notes = record.get("notes", ())
        record = record | {"by_words": any(each.startswith("Words sorted") for each in notes)}
    if "trained" not in record and not (record.get("gates") or record.get("amended")):
        record = record | {"trained": [{"name": "+".join(record["split"]["forget"])}]}
    return {key: value for key, value in record.items() if key != "format_version"} | {
        "settings": migrate_run_settings(settings),
        "method_settings": migrate_method_settings(settings["method"], record["method_settings"]),
    }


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


def migrate_sweep_job(job: Json) -> Json:
    """One entry of a `sweep.json`."""
    method = str(job["identity"].get("method"))
    identity = {"method_version": 1} | migrate_method_settings(method, migrate_run_settings(job["identity"]))
    return {"needs_classes": method != "gate"} | job | {"identity": identity}


def migrate_run_settings(stored: Json) -> Json:
    """Other keys pass through, here and below, because a sweep stores all of a job's settings together."""
    return {"hold_out_classes": False} | {key: value for key, value in stored.items() if key != "tiles"}


def migrate_method_settings(method: str, stored: Json) -> Json:
    for keys, earlier in _EARLIER_TRAINING.items():
        if stored.keys() >= set(keys):
            stored = earlier | stored
    return _EARLIER_DEFAULTS.get(method, {}) | stored


def _first_format_gate(record: Json) -> Json:
    """In format 1 a gate had no record of its own, so one is made from the run's."""
    return {
        "name": "+".join(record["split"]["forget"]),
        "date": "",
        "site": "pool",
        "depth": 0,
        "false_alarm_percent": record["method_settings"]["false_alarm_percent"],
        "figures": record["diagnostics"]["detector"],
    }


def lacks_ledger(gates: Sequence[GateRecord]) -> bool:
    """Whether these may be the gates of a run of format 1, which had one in the pool and wrote no ledger."""
    return [gate.site for gate in gates] == ["pool"]


def with_first_format_gate(edited: Model, record: GateRecord, base: Model) -> GatedModel:
    """Rebuild the ledger of such a run, whose whole edit is that gate."""
    changed = (name for name in base.weights if edited.digests[name] != base.digests[name])
    patch = {name: edited.weights[name] - base.weights[name] for name in changed}
    return GatedModel.of(edited, Ledger((PoolGate(record, patch),)), base)


def kept_in_fp32(model: Model) -> set[str]:
    """A token gate of ledger format 1 tells fp32 from half precision by a bias, which must not be rounded."""
    ledger = ledger_of(model)
    gates = () if ledger.circuit else ledger.of_tokens
    return {str(model.tower.blocks[gate.record.depth + 1].mlp.up.bias) for gate in gates}


def migrate_ledger(version: str, stored: Weights, records: Sequence[GateRecord], edited: Model) -> Weights:
    """The tensors of an `ovdu.ledger`. No release wrote format 2."""
    today = dict(_ungated_apart(stored, records, edited) if version == "1" else stored)
    if (
        version == "3" and "stream/ballast" in today
    ):  # no gate pooled its tokens, so none had spare directions
        offset = today.pop("stream/ballast")
        today |= {"stream/offset": offset, "stream/spare": torch.empty(0, len(offset))}
    return today


def _ungated_apart(stored: Weights, records: Sequence[GateRecord], edited: Model) -> Weights:
    """Format 1 wrote its gates into the tower's own blocks. This separates them from the original weights."""
    original = restored(under("original", stored), edited.weights)
    ungated, today = edited.with_weights(original), prefixed("ungated", original)
    for number, record in enumerate(records):
        own = under(f"gate {number}", stored)
        today |= prefixed(
            f"gate {number}", (_pool_gate if record.site == "pool" else _token_gate)(own, record, ungated)
        )
    return today


def _pool_gate(stored: Weights, record: GateRecord, ungated: Model) -> Weights:
    """It stored its neurons' weights, where today's form is the difference from the base's."""
    mlp, payload = ungated.tower.pool.mlp, under("payload", stored)
    base = {name: ungated.weights[name].cpu() for name in (*mlp.up.names, *mlp.down.names)}
    tensors, neurons = {name: each.clone() for name, each in base.items()}, payload["neurons"]
    mlp.up.matrix(tensors)[neurons], mlp.up.bias_in(tensors)[neurons] = payload["inputs"], payload["biases"]
    mlp.down.matrix(tensors)[:, neurons] = payload["outputs"].T
    mlp.down.bias_in(tensors).add_(payload["mean"])
    return prefixed("patch", {name: tensors[name] - base[name] for name in base})


def _token_gate(stored: Weights, record: GateRecord, ungated: Model) -> Weights:
    """Its classifier was one ReLU unit, on features that were taken after a layer norm's gain and bias."""
    norm, unit = ungated.tower.blocks[record.depth].norm, stored["detector"]
    gain, bias = (ungated.weights[name].cpu() for name in (norm.weight, norm.bias))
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
        "detector/weight": (unit[:-1] * gain)[None],
        "detector/bias": (unit[-1] + unit[:-1] @ bias)[None],
        "detector/heights": torch.tensor([[0.0, 1.0]]),  # it scores the whole picture, and no region
    }
