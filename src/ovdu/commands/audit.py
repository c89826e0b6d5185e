"""`audit_model`: how deep the forgetting goes, in a run or in any edited model beside its base."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ovdu.audit.checks import choose_checks, examine
from ovdu.audit.results import Audit
from ovdu.audit.subject import Subject
from ovdu.commands.held_out import AuditOptions, draw_held_out, load_beside_base, own_split
from ovdu.errors import OvduError
from ovdu.models.devices import choose_device
from ovdu.names import short_name
from ovdu.progress import recorded_warnings, warn
from ovdu.runs.answer import plain_answer
from ovdu.runs.audit_file import read_audit
from ovdu.runs.audit_folder import open_audit_folder, require_audit_folder, store_in_folder, store_in_run
from ovdu.runs.run import ModelLike, as_run, run_around
from ovdu.scoring.comparison import Comparison
from ovdu.scoring.general import draw_general, score_general
from ovdu.settings import SOURCE_KEYS, Data, RunSettings, without_source

NOT_STORED = "The audit was not stored in full."


def audit_model(
    model: ModelLike,
    data: Data | None = None,
    *,
    base: ModelLike | None = None,
    forget: str | Sequence[str] = (),
    checks: str | Sequence[str] = (),
    out: str | Path | None = None,
    device: str | None = None,
    **options: Any,
) -> Audit:
    """Audit a run on its own test pictures, or with `forget` any model on pictures drawn from `data`.

    The first kind is stored in the run folder, and `data` and `base` only say where those have moved to.
    The new folder `out` takes either kind. `checks` adds slow checks, or `all`. `options` are `labels`,
    `general`, `page_pictures`, `templates`, `test_per_cell`, `layout`, `class_names` and `columns`.
    """
    given = {key: value for key, value in options.items() if key in SOURCE_KEYS} | {"data": data}
    asked = AuditOptions.parse(without_source(options) | {"forget": forget, "checks": checks})
    choose_checks(asked.checks)
    choose_device(device)
    run = as_run(model)
    if run:
        load = partial(run.base_and_model, base, device)
    elif base is not None and data and asked.forget:
        load = partial(load_beside_base, model, base, device)
    else:
        raise OvduError(
            f"{model if isinstance(model, str | Path) else 'This model'} is not a run folder. Give the --out "
            "of ovdu unlearn, or audit a checkpoint with: ovdu audit MODEL DATA --base MODEL --forget NAME"
        )
    origin = run or run_around(model)
    settings = origin.settings if origin else RunSettings()
    own_run = None if asked.forget else run
    folder = Path(out).expanduser().absolute() if out else None
    if folder and own_run and folder.resolve() == own_run.folder.resolve():
        folder = None
    if folder:
        require_audit_folder(folder)

    with recorded_warnings() as warnings:
        split = own_split(own_run, given, asked) if own_run else draw_held_out(origin, given, asked)
        labels = asked.labels
        if labels and split.classes:
            warn("The data has classes of its own, so --labels has no effect.")
        elif len(labels) == 1:
            raise OvduError("One label leaves nothing to choose. Give --labels A,B or --labels @FILE.")
        scored = {scores.data: scores for scores in own_run.general} if own_run else {}
        most = settings.general_pictures
        general = [
            draw_general(place, most, origin.fitted_pictures if origin else ())
            for place in asked.general
            if place not in scored
        ]

        models = load()
        choose_checks(asked.checks, models[0])
        if folder:
            open_audit_folder(folder, models[1])
        templates = asked.templates or settings.templates
        comparison = Comparison.of(*models, split, templates)
        scored |= {each.location: score_general(each, *models, templates) for each in general}
        named = [scores.model_copy(update={"data": short_name(place)}) for place, scores in scored.items()]
        home = folder or (own_run.folder if own_run else None)
        audit = examine(Subject.of(comparison, labels, named), asked.checks, _earlier(home))
        if own_run and own_run.coverage:
            warn(
                "The gate was fitted on these pictures, so this audit shows what blanking leaves of them, "
                "and not how many others it misses. Audit it on other pictures with DATA and --forget."
            )
        audit = audit.model_copy(
            update={"warnings": tuple(warnings), "edited": str(run.folder) if run else audit.edited}
        )
        audit = audit.model_copy(update={"answer": plain_answer(own_run, audit)})
        with_pictures = asked.page_pictures and settings.page_pictures
        # The verdict took long to reach, and is worth having even where it cannot be kept.
        try:
            if folder:
                store_in_folder(folder, comparison, own_run, audit, with_pictures=with_pictures)
            elif own_run:
                store_in_run(own_run, comparison, audit, with_pictures=with_pictures)
        except OvduError as error:
            warn(f"{NOT_STORED} {error} --out DIR stores it elsewhere.")
    return audit.model_copy(update={"warnings": tuple(warnings)})


def _earlier(folder: Path | None) -> Audit | None:
    """One that is damaged is simply replaced."""
    with suppress(OvduError):
        return read_audit(folder) if folder else None
    return None
