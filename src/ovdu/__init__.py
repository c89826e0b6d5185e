"""Make CLIP or SigLIP stop recognising a visual domain, and audit how deep the forgetting goes.

The names here and in `ovdu.methods` are the public interface. Every other module may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ovdu.errors import OvduError as OvduError

if TYPE_CHECKING:
    from ovdu.cache import cache_usage as cache_usage
    from ovdu.commands.audit import audit_model as audit_model
    from ovdu.commands.demo import demo as demo
    from ovdu.commands.entanglement import entanglement as entanglement
    from ovdu.commands.evaluate import evaluate as evaluate
    from ovdu.commands.export import export as export
    from ovdu.commands.predict import predict as predict
    from ovdu.commands.scan import scan as scan
    from ovdu.commands.unlearn import unlearn as unlearn
    from ovdu.data.inspection import inspect_data as inspect_data
    from ovdu.store.run import Run as Run
    from ovdu.store.run import load_model as load_model
    from ovdu.store.run import open_run as open_run
    from ovdu.sweeps.reporting import write_report as write_report
    from ovdu.sweeps.shipped import plan as plan
    from ovdu.sweeps.sweeping import sweep as sweep

# Imported on first use: torch takes seconds, and `ovdu --help` must not wait for it.
_MODULES = {
    "Run": "store.run",
    "audit_model": "commands.audit",
    "cache_usage": "cache",
    "demo": "commands.demo",
    "entanglement": "commands.entanglement",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "inspect_data": "data.inspection",
    "load_model": "store.run",
    "open_run": "store.run",
    "plan": "sweeps.shipped",
    "predict": "commands.predict",
    "scan": "commands.scan",
    "sweep": "sweeps.sweeping",
    "unlearn": "commands.unlearn",
    "write_report": "sweeps.reporting",
}

__all__ = ["OvduError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'ovdu' has no attribute '{name}'")
    return getattr(importlib.import_module(f"ovdu.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
