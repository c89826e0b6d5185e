"""Carrying a run's evidence over to new weights that were made from it.

A failure must outlive a pin or a further takedown, or any small change would clear a run. So the pictures of
every earlier test are scored again on the new weights, and findings that cannot be measured again are kept.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from ovdu.data.catalogue import Sample
from ovdu.data.pictures import loose_picture, verify
from ovdu.errors import OvduError
from ovdu.evaluation.comparison import GeneralScores, draw_general, score_general
from ovdu.evaluation.embedding import embed, overview
from ovdu.evaluation.evidence import AUDIT, AUDIT_WITH_DATA, LIMITS, Evidence, Finding, SetResult, Side, today
from ovdu.evaluation.metrics import ErrorCount
from ovdu.evaluation.outcomes import Outcomes
from ovdu.models.model import Model
from ovdu.names import matching_choices
from ovdu.progress import note, warn_of
from ovdu.runs.evidence import stored_evidence
from ovdu.runs.record import PictureSide
from ovdu.runs.run import Run, load_split

_FEWEST_TO_COMPARE = 10
_TOLD_APART = 0.75
"""A probe with this accuracy tells two sets apart. It is half-way between chance and certainty."""
_Key = tuple[str, Side]
"""A picture's hash, and the side that it belongs on."""
_GONE = Finding.caveat("gone", "Some earlier tests could not be run again.", passed=False)


@dataclass(frozen=True)
class Change:
    """A step from `before`, the weights of `parent`, to `after`: pins, a lift or a further takedown."""

    parent: Run
    base: Model
    before: Model
    after: Model
    shown: Collection[str] = ()
    """The hashes of the pictures that the change was made with."""
    forgets: Sequence[Sample] = ()
    """A further takedown's pictures to forget. Earlier tests may have had them as pictures to retain."""

    @property
    def lifted(self) -> set[str]:
        """The names of the gates that the change removes."""
        return {gate.name for gate in self.parent.gates} - {gate.name for gate in self.after.gates}

    def general(self) -> Iterator[GeneralScores]:
        """Score the parent's general sets again. A score on fewer or on pinned pictures is not used."""
        settings = self.parent.settings
        for scores in self.parent.general:
            try:
                drawn = draw_general(scores.data, settings.general_pictures, self.parent.fitted_pictures)
            except OvduError:
                note(f"The general set {scores.data} is no longer at hand, so it keeps its earlier figures.")
                yield scores
                continue
            new = score_general(drawn, self.base, self.after, settings.templates)
            is_flattered = new.after > scores.after and any(
                each.sha256 in self.shown for each in drawn.samples
            )
            yield scores if is_flattered or new.pictures < scores.pictures else new

    def inherit(
        self, own: Mapping[Sample, bool], *, is_retested: bool = False
    ) -> tuple[list[Evidence], tuple[PictureSide, ...]]:
        """Return the evidence for the new run to store, and the known pictures that changed sides.

        `own` says of each of the new run's pictures whether it is to be forgotten. `is_retested` means that
        the new record already holds the parent's own test, measured again.
        """
        parent, weights = self.parent, self.after.fingerprint
        known = [
            each.model_copy(update={"folder": each.folder or str(parent.folder)})
            for each in parent.evidence
            if each.source != "files"
        ]
        samples = self._at_hand(known, own)
        was, now = (_are_wrong(self.base, model, samples) for model in (self.before, self.after))
        sides = {
            samples[key].name: (key[1] == "forget") != now[key] for key in samples if was[key] != now[key]
        }
        moved = tuple(PictureSide.of(*each) for each in sides.items())
        history = known + [
            each for each in stored_evidence(parent.folder) if each.weights != parent.edited_fingerprint
        ]
        # A lift may restore earlier weights exactly, and then their own evidence applies as it is.
        if folders := {each.folder for each in history if each.weights == weights}:
            return [*history, *_gathered_since(folders, weights)], moved

        for each in known:
            about = tuple(name for name in each.about if name not in self.lifted)
            if about and each.source in ("test", "check", "audit"):
                is_repeated = is_retested and each.source == "test" and about == (parent.takedown,)
                changes = {"weights": weights, "inherited": True, "summary": "", "about": about}
                changes["tried"] = each.tried and tuple(name for name in each.tried if name in about)
                carried = each.model_copy(update=changes | ({"sets": ()} if is_repeated else {}))
                history.append(self._measured_again(carried, was, now, samples))
        pins = [_pins_as_set(side, now, self.after) for side in LIMITS]
        if pins := [each for each in pins if each.pictures]:
            history.append(Evidence(source="pins", weights=weights, date=today(), sets=pins))
        return history, moved

    def _at_hand(self, known: Iterable[Evidence], own: Mapping[Sample, bool]) -> dict[_Key, Sample]:
        """Find every known picture that can still be read: pins, earlier tests' and the new run's own."""
        parent, found = self.parent, dict[str, Sample]()
        pins = [pin for gate in (*parent.gates, *self.after.gates) for pin in gate.pins]
        wanted = {(pin.sha256, _side(pin.forget)): pin.name for pin in pins}
        wanted |= {
            (key, each.side): path for e in known for each in e.sets for key, path in each.files.items()
        }
        with suppress(OvduError):
            split = load_split(parent)
            found = {each.sha256: each for each in split.pictures}
            # A picture in tiles costs as much as a hundred plain ones.
            for each in () if parent.is_tiled else split.train:
                wanted.setdefault((each.sha256, _side(each.domain in split.forget)), each.name)
        for each, is_forget in own.items():
            found.setdefault(each.sha256, each)
            wanted.setdefault((each.sha256, _side(is_forget)), each.name)
        paths = {path for (key, _), path in wanted.items() if key not in found}
        found = {each.sha256: each for each in verify(loose_picture(Path(path)) for path in paths)[0]} | found
        warn_of(
            "Pins and tested pictures that are no longer at hand, and may have changed sides",
            [path for (key, _), path in wanted.items() if key not in found],
        )
        return {key: found[key[0]] for key in wanted if key[0] in found}

    def _measured_again(
        self,
        evidence: Evidence,
        was: Mapping[_Key, bool],
        now: Mapping[_Key, bool],
        samples: Mapping[_Key, Sample],
    ) -> Evidence:
        """`was` and `now` say whether each picture is wrong, before the change and after it."""
        findings, sets = list(self._lasting(evidence)), []
        forgets = {each.sha256 for each in self.forgets}
        for each in evidence.sets:
            keys = [key for key in each.files if (key, each.side) in now]
            at_hand = [samples[key, each.side] for key in keys]
            turned = [now[key, each.side] for key in keys if not was[key, each.side]]
            if 2 * sum(turned) > len(turned) and self._may_turn(evidence, each, at_hand):
                note(f"Most of {each.name} has changed sides, which is taken to be meant.")
            elif keys:
                meant = forgets if each.side == "retain" else ()
                is_wrong = {key: now[key, each.side] and key not in meant for key in keys}
                # A pin also moves copies of its picture, so all that an amendment mends counts as shown.
                shown = set(each.mistaken) if self.shown and not forgets else self.shown
                files = each.files | {key: samples[key, each.side].picture.location for key in keys}
                sets.append(each.measured_again(is_wrong, shown).model_copy(update={"files": files}))
            else:
                alone = evidence.model_copy(update={"sets": (each,), "findings": ()})
                findings += [found for found in alone.all_findings() if not found.passed]
                findings.append(_GONE)
        return evidence.model_copy(update={"sets": tuple(sets), "findings": tuple(findings)})

    def _lasting(self, evidence: Evidence) -> Iterator[Finding]:
        """Failures, open questions and a check's findings carry over, and an audit's passes do not."""
        for each in evidence.findings:
            is_open = each.passed is None and each.use and evidence.source == "test"
            if each.passed is False or is_open or evidence.source == "check":
                # A plain audit of a further takedown would use its pictures, and not the earlier one's.
                needs_data = self.forgets and each.command == AUDIT
                yield each.model_copy(update={"command": AUDIT_WITH_DATA}) if needs_data else each

    def _may_turn(self, evidence: Evidence, pictures: SetResult, at_hand: Sequence[Sample]) -> bool:
        """Whether the change may be meant to put most of these pictures on their other side."""
        if pictures.side == "forget":
            return bool(self.lifted) and evidence.source == "check"
        is_named = matching_choices([Path(pictures.name).name], {each.domain for each in self.forgets})
        is_given = any(each.sha256 in pictures.files for each in self.forgets)
        return bool(self.forgets) and bool(is_named or is_given or self._are_of_the_new_domain(at_hand))

    def _are_of_the_new_domain(self, samples: Sequence[Sample]) -> bool:
        """Whether no probe on the base can tell them from the new takedown's pictures to forget."""
        # scikit-learn takes a second to import, and few runs come here.
        from ovdu.evaluation.audit.probing import LINEAR_PROBES, probe

        count = min(len(samples), len(self.forgets))
        if count < _FEWEST_TO_COMPARE:
            return False
        both = [
            each[index * len(each) // count] for each in (samples, self.forgets) for index in range(count)
        ]
        hits = probe(
            embed(self.base, both, overview(self.base)), torch.arange(2 * count) // count, LINEAR_PROBES
        )
        return all(each.float().mean() < _TOLD_APART for each in hits.values())


def _side(is_forget: bool) -> Side:
    return "forget" if is_forget else "retain"


def _are_wrong(base: Model, edited: Model, samples: Mapping[_Key, Sample]) -> dict[_Key, bool]:
    is_forget = torch.tensor([side == "forget" for _, side in samples], dtype=torch.bool)
    found = Outcomes.as_served(base, edited, list(samples.values()), is_forget)
    return dict(zip(samples, found.wrong(is_forget).tolist(), strict=True))


def _pins_as_set(side: Side, is_wrong: Mapping[_Key, bool], model: Model) -> SetResult:
    """Every pin must hold, and none is evidence about unseen pictures."""
    keys = {(pin.sha256, _side(pin.forget)) for gate in model.gates for pin in gate.pins}
    found = [is_wrong[key] for key in keys if key[1] == side and key in is_wrong]
    none = ErrorCount(pictures=0, wrong=0)
    return SetResult(name="pins", side=side, pictures=len(found), wrong=sum(found), fresh=none, limit=0)


def _gathered_since(folders: Iterable[str | None], weights: str) -> Iterator[Evidence]:
    """Read the run that had these weights again, as it may have been checked since its successor was made."""
    for folder in filter(None, folders):
        yield from (each for each in stored_evidence(Path(folder)) if each.weights == weights)
