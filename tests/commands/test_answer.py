import json
from itertools import product

import pytest

import ovdu
from ovdu.audit.results import Check, Served
from ovdu.runs.answer import plain_answer
from ovdu.runs.record import EarlierGates
from ovdu.scoring.metrics import Drift, Scores, Tally
from tests.report.made_up import audit, comparison


def drift(missed=4, lost=11, forget=112, retain=336, **more):
    rates = {
        "misses": 100 * missed / forget,
        "false_alarms": 100 * lost / retain,
        "false_alarms_upper_bound": 6,
    }
    cosines = {"forget_median_cosine": 0, "retain_median_cosine": 1}
    return Drift(forget_pictures=forget, retain_pictures=retain, **rates, **cosines, **more)


@pytest.fixture(scope="module")
def record(gate_run):
    measured = {
        "drift": drift(),
        "before": Scores(forget_accuracy=90, retain_accuracy=90),
        "after": Scores(forget_accuracy=25, retain_accuracy=88),
        "ordinary": {"scenes": Tally(pictures=40, wrong=0), "charts": Tally(pictures=30, wrong=9)},
        "blanks_regions": True,
        "gates": (gate_run.gates[0].model_copy(update={"takes_kinds": ()}),),
        "confidently_wrong": 0,
    }
    return lambda **changes: gate_run.record.model_copy(update=measured | changes)


def audited(verdict, **changes):
    return audit(comparison(per_cell=1), verdict).model_copy(update={"drift": drift()} | changes)


def test_it_gives_the_counts_and_a_permission_for_answers_alone(record):
    assert plain_answer(record()).text == (
        "4 of 112 pictures to forget (ink) are still recognised. 11 of 336 other pictures are lost.\n"
        "Of the built-in pictures, it loses 9 of 30 charts.\n"
        "It may be served on pictures like these, for its answers. Only fp32 arithmetic was tried. "
        "Its embeddings may still tell what the pictures show: no audit has settled that. "
        "Do not hand out its weights, embeddings or patch tokens."
    )


@pytest.mark.parametrize(
    ("changes", "may_serve", "words"),
    [
        ({"drift": drift(10, 5, 100, 100, retain_partly=9)}, True, "5 of 100 other pictures are lost, and 9"),
        ({"drift": drift(10, 5, 100, 100, forget_partly=1)}, False, "and 1 blanked only in part"),
        ({"drift": drift(10, 5, 100, 100, forget_partly=1, forget_mostly=1)}, True, "1 blanked only in part"),
        ({"drift": drift(10, 6, 100, 100)}, False, "over 5% of the others"),
        ({"drift": drift(0, 0, 9, 100)}, False, "too few pictures"),
        ({"drift": drift(cross_validated=True)}, True, "cross-validated"),
        ({"drift": None}, False, "ovdu check"),
        ({"after": Scores(forget_accuracy=42, retain_accuracy=90)}, False, "still recognises too much"),
        ({"after": Scores(forget_accuracy=25, retain_accuracy=84)}, False, "lost accuracy"),
        (
            {"earlier": EarlierGates(domains=(), set_aside=40, released=5, forgotten=0, lost=0)},
            False,
            "5 of those are no longer wholly forgotten",
        ),
        ({"ordinary": {"charts": Tally(pictures=6, wrong=0, partly=2)}}, True, "2 are blanked in part"),
        ({"ordinary": {}}, True, "were not tried, and may be lost"),
        ({"blanks_regions": False}, True, "judges whole pictures"),
        ({"blanks_regions": None}, True, "inside another may still be recognised"),
        ({"gates": (), "confidently_wrong": 61}, True, "61 are given a wrong class with over 90% confidence"),
        ({"gates": ()}, True, "28 of 112 pictures to forget (ink) are still given the right class"),
        (
            {"earlier": EarlierGates(domains=("neon",), set_aside=40, forgotten=8, lost=10)},
            True,
            "Earlier gates already take neon. 40 more are theirs on purpose, and not counted. "
            "The newest gate adds 100 forgotten, and 1 lost.",
        ),
    ],
)
def test_each_finding_is_said_and_the_limits_hold(record, changes, may_serve, words):
    answer = plain_answer(record(**changes))
    assert (answer.may_serve, "It may be served" in answer.text) == (may_serve, may_serve)
    assert words in answer.text


def test_a_kind_of_picture_that_is_given_up_is_named(record, gate_run):
    gates = (gate_run.gates[0].model_copy(update={"takes_kinds": ("charts",)}),)
    assert "It takes charts to belong to what it forgets" in plain_answer(record(gates=gates)).text


def test_a_rounded_checkpoint_or_an_audit_can_withdraw_the_permission(record, gate_run):
    rounded = gate_run.checkpoint.model_copy(update={"dtype": "float16", "drift": drift(missed=50)})
    assert "Do not serve it: in float16, over 10%" in plain_answer(record(checkpoint=rounded)).text
    for found in (
        audited("not-forgotten"),
        audited("hidden", retention_lost="Fell."),
        audited("hidden", drift=drift(50)),
    ):
        assert not plain_answer(record(), found).may_serve
        assert not plain_answer(None, found).may_serve


def test_only_a_probe_that_failed_widens_the_permission_and_none_overrules_the_counts(record):
    def permission(found):
        return [
            each
            for each in plain_answer(record(), found).text.splitlines()[-1].split(". ")
            if each.startswith(("It may", "Do not"))
        ]

    for verdict, tokens in product(("inconclusive", "hidden"), ("erased", "readable")):
        assert permission(audited(verdict, token_verdict=tokens)) == permission(None)
    assert "a probe reads 61%" in plain_answer(record(), audited("hidden")).text
    assert permission(audited("erased-from-embeddings", token_verdict="inconclusive"))[1].endswith(
        "weights or patch tokens."
    )
    erased = audited("erased-from-embeddings", token_verdict="erased")
    assert permission(erased) == [
        "It may be served on pictures like these, for its answers, embeddings and patch tokens",
        "Do not hand out its weights.",
    ]
    assert not plain_answer(record(drift=drift(missed=50)), erased).may_serve


def test_it_names_the_forms_that_break_what_holds_in_fp32(record):
    sound = {"pictures": 90, "not_finite": 0, "changed_sides": 2, "cosines": (1, 1), "base_cosines": (1, 1)}
    sound |= {"highest_label": 60, "on_embeddings": None, "on_tokens": None}
    changes = {"fp32": {}, "fp16": {"not_finite": 1}, "bf16": {}, "nf4": {"changed_sides": 3}}
    forms = {name: Served(form=name, **sound | each) for name, each in changes.items()}
    found = audited("inconclusive", checks={"serving": Check(title="", description="", forms=forms)})
    assert "Do not serve it in fp16 or nf4." in plain_answer(record(), found).text


def test_the_commands_end_with_it(cli, gate_run, tmp_path, data):
    folder = tmp_path / "run"
    printed = cli(
        "amend", gate_run.folder, "--must-forget", data / "ink/bars/000.png", "--out", folder
    ).stdout
    assert printed.endswith(f"\n{ovdu.open_run(folder).answer.text}\n")
    printed, answer = cli("audit", folder).stdout, ovdu.open_run(folder).answer
    assert printed.endswith(f"\n{answer.text}\n")
    assert json.loads((folder / "audit.json").read_text())["answer"] == answer.model_dump()
    for file in ("report.html", "model/README.md"):
        assert all(line in (folder / file).read_text() for line in answer.text.splitlines())
