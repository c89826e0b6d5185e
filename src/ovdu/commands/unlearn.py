"""`unlearn`: from pictures and a model to a run folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ovdu.commands.config_file import with_config
from ovdu.commands.execution import execute, save
from ovdu.commands.job import prepare_job
from ovdu.methods.registry import MethodFunction
from ovdu.models.loading import IN_MEMORY
from ovdu.models.model import Model
from ovdu.store.checkpoint import checkpoint_bytes
from ovdu.store.folder import claimed, require_room
from ovdu.store.run import ModelLike, Run, load_model, open_run
from ovdu.store.settings import Data, normalise_keys


def unlearn(
    data: Data | None = None,
    *,
    forget: str | Sequence[str] | None = None,
    out: str | Path,
    model: ModelLike | None = None,
    method: str | MethodFunction | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> Run:
    """Make `model` forget the domains `forget` of `data`, and write the run to the new folder `out`.

    `settings` are those of `--set`, such as `shots=4` or `preset="paper"`. They overrule `config`, which is
    a TOML file or a `run.json`. A model in memory stays as it is.
    """
    model = model.folder if isinstance(model, Run) else model
    in_memory = isinstance(model, Model | nn.Module | tuple)
    named = {
        "data": data,
        "forget": forget,
        "model": IN_MEMORY if in_memory else model and str(model),
        "method": getattr(method, "__name__", "method") if callable(method) else method,
    }
    values = normalise_keys(settings) | {key: value for key, value in named.items() if value is not None}
    if config is not None:
        values = with_config(Path(config).expanduser(), values)

    folder = Path(out).expanduser().absolute()
    with claimed(folder):
        job = prepare_job(values, method if callable(method) else None)
        base = load_model(
            model if in_memory and model is not None else job.settings.model, device=job.settings.device
        )
        require_room(folder, checkpoint_bytes(base))
        save(execute(job, base), folder, with_checkpoint=True)
    return open_run(folder)
