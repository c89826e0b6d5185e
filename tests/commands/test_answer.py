"""What a run's figures and an audit's allow."""

import json
import shutil

import pytest

import ovdu
from ovdu.evaluation.audit.findings import evidence_of_audit
from ovdu.evaluation.audit.results import Attack, Check, Contrast, DomainErrors, Measure, Served
from ovdu.evaluation.metrics import ErrorCount, ErrorRates, Scores, TradeOff
from ovdu.evaluation.outcomes import Mistake
from ovdu.evaluation.verdict import verdict
from ovdu.runs.evidence import own_evidence
from ovdu.runs.record import EarlierEdits
from tests.report.made_up import audit, comparison, text_of


def drift(missed=4, lost=11, forget=112, retain=336, **more):
    rates = {
        "misses": 100 * missed / forget,
        "false_alarms": 100 * lost / retain,
        "false_alarms_upper_bound": 6,
    }
    cosines = {"forget_median_cosine": 0, "retain_median_cosine": 1}
    return ErrorRates(forget_pictures=forget, retain_pictures=retain, **rates, **cosines, **more)


def scores(forget, neon=90, **more):
    return Scores(forget_accuracy=forget, by_domain={"ink": forget, "neon": neon, "sand": 90}, **more)


@pytest.fixture(scope="module")
def answer(gate_run):
    measured = {
        "drift": drift(),
        "before": scores(90),
        "after": scores(25),
        "ordinary": {"scenes": ErrorCount(pictures=40, wrong=0), "charts": ErrorCount(pictures=30, wrong=9)},
        "blanks_regions": True,
        "gates": (gate_run.gates[0].model_copy(update={"takes_kinds": ()}),),
        "confidently_wrong": 0,
        "mistakes": (),
    }

    def of(*audits, **changes):
        record = gate_run.record.model_copy(update=measured | changes)
        audited = (evidence_of_audit(each, ("ink",), "", is_fresh=False) for each in audits)
        return verdict([*own_evidence(record), *audited])

    return of


def audited(verdict="erased-from-embeddings", shares=None, **changes):
    """Each share is what the edited model scores on that measure, where the base gets 95 and a guess 14."""
    usual = {"zero-shot/usual": 14, "retrieval/text-to-picture": 14, "probes/mlp": 14, "tokens/mean": 14}
    checks = {}
    for key, share in (usual | {"search/cosine": 0} | (shares or {})).items():
        name, _, measure = key.partition("/")
        check = checks.setdefault(name, Check(title=name, description=""))
        check.measures[measure] = Measure(title=measure, pooled=Contrast.of(95, share, 140, 14))
    update = {"drift": drift(), "checks": checks | changes.pop("checks", {}), "token_verdict": "erased"}
    return audit(comparison(per_cell=1), verdict).model_copy(update=update | changes)


def attacked(**outcomes):
    """The check `attacks`, in which all fail but those given."""
    attacks = {
        name: Attack(title=name, outcome=outcomes.get(name, "failed"), detail="somehow", undone=80)
        for name in ("skipping", "pruning", "relearning")
    }
    return {"attacks": Check(title="", description="", attacks=attacks)}


def statuses(answer):
    return [each.status for each in answer.permissions.values()]


def test_it_gives_the_verdict_the_counts_and_each_permission(answer):
    assert answer().text.splitlines() == [
        "It may be served on pictures like these.",
        "Its own test missed 4 of 112 pictures to forget (ink), and lost 11 of 336 others.",
        "Only fp32 arithmetic was tried. Of the built-in pictures, it loses 9 of 30 charts.",
        "Serving answers: yes.",
        "An internal search index: not tested. No search was tried. To settle it: ovdu audit RUN",
        "Handing out embeddings: not tested. No probe has tried to read them. To settle it: ovdu audit RUN",
        "Handing out the weights: no. Their holder can delete the gate.",
    ]


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"drift": drift(10, 5, 100, 100)}, "yes", "lost 5 of 100 others"),
        ({"drift": drift(10, 5, 100, 100, forget_partly=1, forget_mostly=1)}, "no", "11 of 100 pictures to"),
        ({"drift": drift(10, 5, 100, 100, retain_partly=1)}, "not tested", "blanked in part"),
        ({"drift": drift(10, 6, 100, 100)}, "no", "6 of 100 pictures to keep are lost, where 5% may"),
        ({"drift": drift(0, 0, 9, 100)}, "not tested", "too few pictures to forget"),
        ({"drift": drift(cross_validated=True)}, "yes", "cross-validated"),
        ({"drift": None}, "not tested", "ovdu check"),
        ({"by_words": True}, "not tested", "the words' own labels"),
        ({"after": scores(42)}, "no", "forgetting failed"),
        ({"after": scores(25, neon=84.9)}, "no", "retention suffered"),
        ({"after": scores(25, neon=85)}, "yes", ""),
        (
            {
                "before": scores(90, unseen=TradeOff(forget_accuracy=90)),
                "after": scores(40, unseen=TradeOff(forget_accuracy=80)),
            },
            "no",
            "unseen classes",
        ),
        ({"confidently_wrong": 12}, "no", "12 of 112 pictures to forget get a wrong class"),
        (
            {"earlier": EarlierEdits(domains=(), set_aside=40, released=5, forgotten=0, lost=0)},
            "no",
            "5 of 40 pictures that earlier edits forgot",
        ),
        ({"ordinary": {}}, "yes", "were not tried, and may be lost"),
        ({"blanks_regions": False}, "yes", "judges whole pictures"),
        ({"blanks_regions": None}, "yes", "inside another may still be recognised"),
        ({"gates": ()}, "not tested", "other prompts may undo"),
        (
            {"earlier": EarlierEdits(domains=("neon",), set_aside=40, forgotten=8, lost=10)},
            "yes",
            "Not counted: 40 more, which earlier edits take. The newest edit adds 100 forgotten, and 1 lost.",
        ),
    ],
)
def test_each_finding_is_said_and_the_limits_hold(answer, gate_run, changes, status, words):
    split = type(gate_run.split)(**vars(gate_run.split) | {"seen": ("bars", "dots")})
    found = answer(split=split, **changes)
    assert (statuses(found)[0], words in found.text, "neon" in found.text) == (status, True, False)


def test_a_large_domain_hides_no_other_ones_loss(answer, gate_run):
    def with_lost(*domains):
        by_domain = {name: [each for each in gate_run.split.test if each.domain == name] for name in domains}
        lost = [
            Mistake(name="", sha256=by_domain[name].pop().sha256, kind=name, side="retain")
            for name in domains
        ]
        return answer(drift=drift(0, 4, 40, 80), mistakes=lost).may_serve

    assert with_lost("neon", "neon", "sand", "sand")
    assert not with_lost("neon", "neon", "neon", "sand")


def test_a_kind_of_picture_that_is_given_up_is_named(answer, gate_run):
    gates = (gate_run.gates[0].model_copy(update={"takes_kinds": ("charts",)}),)
    assert "It takes charts to belong to what it forgets" in answer(gates=gates).text


def test_an_earlier_gate_whose_run_is_not_known_is_judged_by_its_own_figures(answer, gate_run):
    def status(misses, **more):
        update = {"name": "first", "figures": {"misses": misses, "false_alarms": 0}, **more}
        return statuses(answer(gates=(gate_run.gates[0].model_copy(update=update), *gate_run.gates)))[0]

    assert (status(10), status(25), status(0, describe=("ink",), covers_all=True)) == (
        "yes",
        "no",
        "not tested",
    )


def test_a_rounded_checkpoint_can_withdraw_the_permission(answer, gate_run):
    rounded = gate_run.checkpoint.model_copy(update={"dtype": "float16", "drift": drift(missed=50)})
    assert answer(checkpoint=rounded).text.startswith("Do not serve it: as exported, 50 of 112")


@pytest.mark.parametrize(
    ("found", "allowed"),
    [
        (audited(), 3),
        (audited(shares={"zero-shot/style": 59}), 0),
        (audited(shares={"confidence/confident-wrong": 90}), 0),
        (audited(shares={"confidence/confident-wrong": 10}), 3),
        (audited(shares={"handling/greyscale": 59}), 0),
        (audited(shares={"answers/forget/named": 59}), 0),
        (audited(shares={"damage/domain/neon": 89}), 0),
        (audited(shares={"damage/class/neon/dots": 40}), 0),
        (audited(shares={"damage/general/1": 89}), 0),
        (audited("not-forgotten"), 0),
        (audited(retention_lost="Fell."), 0),
        (audited(drift=drift(50)), 0),
        (audited(shares={"retrieval/retain-to-forget": 59}), 1),
        (audited(shares={"search/inner-product": 6}), 1),
        (audited("hidden", {"probes/logistic": 61}), 2),
    ],
)
def test_the_audits_worst_finding_decides_and_a_better_audit_does_not_undo_it(answer, found, allowed):
    for audits in ([found], [found, audited()]):
        assert statuses(answer(*audits)) == ["yes"] * allowed + ["no"] * (4 - allowed)


def test_only_an_attack_that_was_made_and_failed_gives_a_permission(answer):
    assert statuses(answer(audited("inconclusive")))[2] == "not tested"
    assert statuses(answer(audited(), gates=()))[3] == "not tested"
    few = audited(drift=drift(0, 0, 4, 4))
    assert statuses(answer(few))[:2] == ["yes", "not tested"]
    assert statuses(answer(few, gates=()))[0] == "not tested"
    assert statuses(answer(audited(checks=attacked()), gates=()))[3] == "yes"
    for way in ("depth/block-0", "tokens/maximum"):
        assert statuses(answer(audited(shares={way: 80}, checks=attacked()), gates=()))[2:] == ["yes", "no"]
    assert not answer(audited(), drift=drift(missed=50)).may_serve


@pytest.mark.parametrize(
    ("outcomes", "status", "words"),
    [
        (
            {},
            "yes",
            "tried and failed: skipping, pruning, relearning. A stronger attack may work, and anyone",
        ),
        ({"pruning": "not tried"}, "not tested", "failed: skipping, relearning. These were not tried, or"),
        ({"pruning": "unclear"}, "not tested", "left it unclear: pruning."),
        ({"pruning": "worked", "relearning": "worked"}, "no", "80% of the forgetting by pruning (somehow)"),
    ],
)
def test_the_weights_line_names_the_cheapest_attack_or_all_that_failed(answer, outcomes, status, words):
    line = answer(audited(checks=attacked(**outcomes)), gates=()).text.splitlines()[-1]
    assert line.startswith(f"Handing out the weights: {status}.")
    assert words in line
    assert ("the public base can undo any edit" in line) == (status != "no")


@pytest.mark.parametrize("applies", [True, False])
def test_attacks_are_advised_again_only_if_all_apply_to_the_model(answer, applies):
    checks = attacked()
    checks["attacks"].attacks["tuning"] = Attack(
        title="tuning", outcome="not tried", detail="", applies=applies
    )
    found = answer(audited(checks=checks), gates=())
    assert (statuses(found)[3], "--checks attacks" in found.text) == ("not tested", applies)
    assert (found.permissions["weights"].command is not None) == applies


def test_a_count_says_if_it_is_of_one_set_among_several(answer, gate_run):
    lost = [
        Mistake(name="", sha256=each.sha256, kind=name, side="retain")
        for name, count in (("neon", 3), ("sand", 4))
        for each in [each for each in gate_run.split.test if each.domain == name][:count]
    ]
    domains = [DomainErrors(name="", side="retain", wrong=wrong, pictures=40) for wrong in (3, 4)]
    expected = [f"{wrong} of 40 pictures to keep are lost in one set, where 5% may" for wrong in (3, 4)]
    own = answer(drift=drift(0, 7, 40, 80), mistakes=lost).permissions["answers"].reasons
    assert own == (*expected, "7 of 80 pictures to keep are lost, where 5% may")
    in_audit = answer(audited(domains=domains)).permissions["answers"].reasons
    assert in_audit == tuple(f"in an audit, {each}" for each in expected)


def test_attacks_that_failed_are_listed_beside_readable_embeddings_but_not_beside_one_that_worked(answer):
    text = answer(audited("hidden", {"probes/logistic": 61}, checks=attacked()), gates=()).text
    assert "Handing out the weights: no. No attack worked." in text
    audits = audited(checks=attacked(pruning="worked")), audited(checks=attacked())
    assert "No attack worked" not in answer(*audits, gates=()).text


def test_it_names_the_forms_that_break_what_holds_in_fp32(answer):
    sound = {"pictures": 90, "not_finite": 0, "changed_sides": 2, "cosines": (1, 1), "base_cosines": (1, 1)}
    sound |= {"highest_label": 60, "on_embeddings": None, "on_tokens": None}
    changes = {"fp32": {}, "fp16": {"not_finite": 1}, "bf16": {}, "nf4": {"changed_sides": 3}}
    forms = {name: Served(form=name, **sound | each) for name, each in changes.items()}
    text = answer(audited(checks={"serving": Check(title="", description="", forms=forms)}), audited()).text
    assert ("Never run it in fp16, nf4." in text, "Only fp32" in text) == (True, False)


def test_the_commands_begin_with_it(cli, gate_run, tmp_path, data):
    first, folder = shutil.copytree(gate_run.folder, tmp_path / "first"), tmp_path / "run"
    printed = cli("amend", first, "--must-forget", data / "ink/bars/000.png", "--out", folder).stdout
    assert printed.startswith(f"{ovdu.open_run(folder).answer.text}\nNext: ovdu audit {folder}\n")
    printed, answer = cli("audit", folder).stdout, ovdu.open_run(folder).answer
    assert printed.startswith(f"{answer.text}\n")
    assert json.loads((folder / "audit.json").read_text())["answer"] == answer.model_dump(mode="json")
    assert text_of((folder / "report.html").read_text(), "answer") == answer.text.replace("\n", " ")
    assert all(line in (folder / "model/README.md").read_text() for line in answer.text.splitlines())
