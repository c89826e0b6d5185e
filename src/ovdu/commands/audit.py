"""`audit_model`: how deep the forgetting goes, in a run or in any edited model beside its base."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ovdu.commands import arguments
from ovdu.commands.arguments import absolute, takes
from ovdu.config import SplitSettings
from ovdu.data.source import read_catalogue
from ovdu.data.split import Split, choose_forget, draw_test
from ovdu.errors import OvduError, a_few
from ovdu.evaluation.audit.checks import choose_checks, examine
from ovdu.evaluation.audit.findings import evidence_of_audit
from ovdu.evaluation.audit.results import Audit
from ovdu.evaluation.audit.subject import Subject
from ovdu.evaluation.comparison import Comparison, draw_general, score_general
from ovdu.evaluation.evidence import Evidence, Finding, open_questions, takedowns
from ovdu.evaluation.verdict import verdict
from ovdu.methods.gate.ledger import holds_gate
from ovdu.models.devices import choose_device
from ovdu.models.model import Model
from ovdu.names import matching_choices, short_name
from ovdu.progress import recorded_warnings, warn
from ovdu.runs.checkpoint import weights_sha256
from ovdu.runs.evidence import HOLDS_LEDGER, add_evidence, evidence_of, of_files, read_audit
from ovdu.runs.folder import CHECKPOINT
from ovdu.runs.page import open_audit_folder, renew_answer, require_audit_folder, store_audit
from ovdu.runs.run import (
    Run,
    as_run,
    load_beside_base,
    load_split,
    run_around,
    without_other_takedowns,
)
from ovdu.settings import (
    RunSettings,
    parse_locations,
    source_of,
)

NOT_STORED = "The audit was not stored in full."

_PICTURES_PER_DOMAIN = 120
"""At least this many are drawn by default, which leaves a margin over the 100 that a verdict needs."""


@takes(arguments.Audit)
def audit_model(asked: arguments.Audit) -> Audit:
    """Audit a run on its own test pictures, or with `forget` any model on pictures drawn from `data`.

    The first kind is stored in the run folder, and `data` and `base` only say where those have moved to.
    The new folder `out` takes either kind, and a run's answer counts both.
    """
    model, data, base, out, device = asked.model, asked.data, asked.base, asked.out, asked.device
    given = asked.source_values(data)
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
    folder = absolute(out) if out else None
    if folder and own_run and folder.resolve() == own_run.folder.resolve():
        folder = None
    if folder:
        require_audit_folder(folder)

    with recorded_warnings() as warnings:
        split = _own_split(own_run, given, asked) if own_run else _draw_held_out(origin, given, asked)
        split = without_other_takedowns(split, origin) if origin else split
        labels = asked.labels
        if labels and split.classes:
            warn("The data has classes of its own, so --labels has no effect.")
        elif len(labels) == 1:
            raise OvduError("One label leaves nothing to choose. Give --labels A,B or --labels @FILE.")
        scored = {scores.data: scores for scores in own_run.general} if own_run else {}
        most = settings.general_pictures
        general = [
            draw_general(location, most, origin.fitted_pictures if origin else ())
            for location in parse_locations(asked.general)
            if location not in scored
        ]

        models = load()
        choose_checks(asked.checks, models[0])
        if folder:
            open_audit_folder(folder, models[1])
        templates = asked.templates or settings.templates
        comparison = Comparison.of(*models, split, templates)
        scored |= {each.location: score_general(each, *models, templates) for each in general}
        named = [
            scores.model_copy(update={"data": short_name(location)}) for location, scores in scored.items()
        ]
        home = folder or (own_run.folder if own_run else None)
        say = next((gate.say for gate in origin.gates if gate.say), None) if origin else None
        audit = examine(Subject.of(comparison, labels, named, say), asked.checks, _earlier(home))
        if own_run and own_run.coverage:
            warn(
                "The gate was fitted on these pictures, so this audit shows what blanking leaves of them, "
                "and not how many others it misses. Audit it on other pictures with DATA and --forget."
            )
        owner = run or _owner(origin, models[0])
        leaks = of_files(owner.folder / CHECKPOINT if owner else model)
        update = {
            "edited": str(run.folder) if run else audit.edited,
            "checkpoint_sha256": owner.checkpoint.sha256 if owner and owner.checkpoint else None,
            "refusal": f"The checkpoint fails, since {HOLDS_LEDGER}." if leaks else None,
        }
        audit = audit.model_copy(update=update)
        evidence = leaks + _with_audit(owner, audit, models[1], is_fresh=own_run is None)
        answer = verdict(evidence, owner.folder if owner else None)
        audit = audit.model_copy(update={"warnings": tuple(warnings), "answer": answer})
        with_pictures = asked.page_pictures and settings.page_pictures
        if owner:
            with _or_warning():  # first, since audit.json may be the only record of an earlier audit
                add_evidence(owner.folder, (each for each in evidence if each.source == "audit"))
        if home:
            with _or_warning():
                store_audit(home, audit, comparison, own_run, evidence, with_pictures=with_pictures)
        if owner:
            with _or_warning():
                renew_answer(owner, models[1])
    return audit.model_copy(update={"warnings": tuple(warnings)})


@contextmanager
def _or_warning() -> Iterator[None]:
    """The verdict took long to reach, and is worth having even where it cannot be kept."""
    try:
        yield
    except OvduError as error:
        warn(f"{NOT_STORED} {error} --out DIR stores it elsewhere.")


def _owner(origin: Run | None, base: Model) -> Run | None:
    """The run that keeps this audit: its `model/` was audited, unchanged and against the run's own base."""
    if origin and origin.checkpoint and base.fingerprint == origin.base.fingerprint:
        return origin if weights_sha256(origin.folder / CHECKPOINT) == origin.checkpoint.sha256 else None
    return None


def _with_audit(run: Run | None, audit: Audit, edited: Model, *, is_fresh: bool) -> list[Evidence]:
    """All that is known of the weights, with this audit last."""
    if run is None:  # the audit's pictures stand for its own test
        counts = (each for each in Finding.of_rates(audit.drift) if each.passed is None)
        untried = (*counts, *open_questions(is_gated=holds_gate(edited), audit="ovdu audit MODEL DATA"))
        known = [Evidence(source="test", weights=audit.edited_fingerprint, findings=untried)]
        return [*known, evidence_of_audit(audit, (), audit.edited_fingerprint, is_fresh=True)]
    known = evidence_of(run, run.folder, _earlier(run.folder))
    named = tuple(
        name for name in takedowns(known) if is_fresh and matching_choices(name.split("+"), audit.forget)
    )
    about = named or takedowns(known)[:1]
    return [*known, evidence_of_audit(audit, about, run.edited_fingerprint or "", is_fresh=is_fresh)]


def _earlier(folder: Path | None) -> Audit | None:
    """The audit that the folder already holds. A damaged one is simply replaced."""
    with suppress(OvduError):
        return read_audit(folder) if folder else None
    return None


def _own_split(run: Run, given: Mapping[str, Any], asked: arguments.Audit) -> Split:
    if run.is_lifted and not run.drift:
        raise OvduError(
            f"The pictures of {run.folder} are those of a gate that was lifted. Audit what it still forgets "
            "with DATA and --forget NAME."
        )
    if asked.templates or asked.test_per_cell or asked.class_names:
        raise OvduError(
            "A run is audited with its own test pictures, prompts and class names. To choose others, "
            f"add --forget {','.join(run.split.forget)}."
        )
    return load_split(run, run.source_with(given) if given else None)


def _draw_held_out(run: Run | None, given: Mapping[str, Any], asked: arguments.Audit) -> Split:
    """Draw a split of test pictures alone. If the model is a run, they are none that it was fitted to."""
    source = run.source_with(given) if run and not asked.data else source_of(given)
    catalogue = read_catalogue(source, forget=asked.forget)
    forget = choose_forget(catalogue.domains, asked.forget)
    fitted = run.fitted_pictures if run else set()
    if run:
        # By name first, so that the draw is not spent on them, and by content below, for renamed copies.
        names = {picture.name for picture in (*run.split.train, *run.split.validation)}
        others = tuple(picture for picture in catalogue.pictures if picture.name not in names)
        catalogue = replace(catalogue, pictures=others)
    else:
        warn(
            "Nothing says which pictures this model was edited on. "
            "DATA must hold none of them, or the figures flatter it."
        )
    enough = math.ceil(_PICTURES_PER_DOMAIN / max(1, len(catalogue.classes)))
    per_cell = asked.test_per_cell or max(enough, int(SplitSettings().test_per_cell))
    drawn, skipped = draw_test(catalogue, per_cell=per_cell)
    test = tuple(sample for sample in drawn if sample.sha256 not in fitted)
    retained = [domain for domain in catalogue.domains if domain not in forget]
    for domains in (*([domain] for domain in forget), retained):
        if not any(sample.domain in domains for sample in test):
            raise OvduError(f"Too few pictures: {a_few(domains)} has no held-out one. Add readable pictures.")
    return Split.for_scoring(catalogue, test, skipped, forget=forget, seen=run.split.seen if run else ())
