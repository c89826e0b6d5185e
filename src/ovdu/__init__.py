"""Make CLIP or SigLIP stop recognising a visual domain, and audit how deep the forgetting goes.

The names here and in `ovdu.methods` are the public interface. Every other module may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ovdu.errors import OvduError as OvduError

if TYPE_CHECKING:
    from ovdu.cache import cache_usage as cache_usage
    from ovdu.data.inspection import inspect_data as inspect_data
    from ovdu.runs.auditing import audit_model as audit_model
    from ovdu.runs.demo import demo as demo
    from ovdu.runs.entanglement import entanglement as entanglement
    from ovdu.runs.evaluation import evaluate as evaluate
    from ovdu.runs.exporting import export as export
    from ovdu.runs.prediction import predict as predict
    from ovdu.runs.scanning import scan as scan
    from ovdu.runs.stored import Run as Run
    from ovdu.runs.stored import load_model as load_model
    from ovdu.runs.stored import open_run as open_run
    from ovdu.runs.unlearning import unlearn as unlearn
    from ovdu.sweeps.reporting import write_report as write_report
    from ovdu.sweeps.shipped import plan as plan
    from ovdu.sweeps.sweeping import sweep as sweep

# Imported on first use: torch takes seconds, and `ovdu --help` must not wait for it.
_MODULES = {
    "Run": "runs.stored",
    "audit_model": "runs.auditing",
    "cache_usage": "cache",
    "demo": "runs.demo",
    "entanglement": "runs.entanglement",
    "evaluate": "runs.evaluation",
    "export": "runs.exporting",
    "inspect_data": "data.inspection",
    "load_model": "runs.stored",
    "open_run": "runs.stored",
    "plan": "sweeps.shipped",
    "predict": "runs.prediction",
    "scan": "runs.scanning",
    "sweep": "sweeps.sweeping",
    "unlearn": "runs.unlearning",
    "write_report": "sweeps.reporting",
}

__all__ = ["OvduError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'ovdu' has no attribute '{name}'")
    return getattr(importlib.import_module(f"ovdu.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
