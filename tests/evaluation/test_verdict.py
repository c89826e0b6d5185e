"""The verdict's promises, over any evidence that the commands can leave."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovdu.evaluation.evidence import Evidence, Finding, SetResult, exceeds, open_questions
from ovdu.evaluation.metrics import ErrorCount
from ovdu.evaluation.verdict import TITLES, verdict

RANKS = {"no": 0, "not tested": 1, "yes": 2}
USES = {
    "prompts": "answers",
    "check": "answers",
    "search": "search",
    "probes": "embeddings",
    "weights": "weights",
}
quickly = settings(max_examples=150, deadline=None, database=None, derandomize=True)


def counted(side, wrong, pictures, *, limit=100, is_fresh=True):
    keys = [f"{side} {number}" for number in range(pictures)]
    count = ErrorCount(pictures=pictures, wrong=wrong)
    fresh = count if is_fresh else ErrorCount(pictures=0, wrong=0)
    lists = {"files": dict.fromkeys(keys, ""), "mistaken": keys[:wrong]}
    return SetResult(**dict(count), **lists, name="set", side=side, limit=limit, fresh=fresh)


def finding(question, passed):
    return Finding(question=question, use=USES[question], passed=passed, text=question)


def evidence(source="test", *sets, about=("ink",), **more):
    return Evidence(source=source, about=about, weights="", sets=sets, **more)


def own(missed=0, lost=0, forget=40, retain=40, *, is_gated=True):
    sets = counted("forget", missed, forget), counted("retain", lost, retain)
    return evidence("test", *sets, findings=tuple(open_questions(is_gated=is_gated)))


def statuses(*known):
    return [each.status for each in verdict(known).permissions.values()]


def ranks(known):
    return [RANKS[each] for each in statuses(*known)]


@st.composite
def any_set(draw):
    pictures = draw(st.integers(1, 45))
    wrong = draw(st.just(0) | st.integers(0, pictures))
    options = {"limit": draw(st.sampled_from([0, 5, 100])), "is_fresh": draw(st.booleans())}
    return counted(draw(st.sampled_from(["forget", "retain"])), wrong, pictures, **options)


def any_evidence(results=(True, True, True, False, None), sets=2):
    return st.builds(
        Evidence,
        source=st.sampled_from(["test", "check", "audit"]),
        about=st.sampled_from([("ink",), ("neon",), ("ink", "neon")]),
        weights=st.just(""),
        inherited=st.booleans(),
        sets=st.lists(any_set(), max_size=sets),
        findings=st.lists(
            st.builds(finding, st.sampled_from(list(USES)), st.sampled_from(results)), max_size=4
        ),
    )


PASSED_AUDIT = evidence("audit", findings=[finding(each, True) for each in USES])
STARTS = [[], [own()], [own(is_gated=False), PASSED_AUDIT], [own(forget=5)]]
known_so_far = st.builds(list.__add__, st.sampled_from(STARTS), st.lists(any_evidence(), max_size=2))


@quickly
@given(known_so_far, any_evidence(results=(False, None), sets=0))
def test_more_bad_evidence_never_improves_it(known, bad):
    if bad.source == "test":  # a test that finds nothing is not a test that passes
        bad = bad.model_copy(update={"sets": own(forget=1, retain=1).sets})
    assert all(new <= old for old, new in zip(ranks(known), ranks([*known, bad]), strict=True))


@quickly
@given(known_so_far, any_set(), st.booleans())
def test_one_more_wrong_picture_never_improves_it(known, checked, inherited):
    worse = checked.measured_again(
        {key: place <= checked.wrong for place, key in enumerate(checked.files)}, ()
    )
    old, new = (ranks([*known, evidence("check", each, inherited=inherited)]) for each in (checked, worse))
    assert all(after <= before for before, after in zip(old, new, strict=True))


@quickly
@given(known_so_far, st.lists(any_evidence(results=(True,)), max_size=3), st.sampled_from(list(USES)))
def test_no_pass_outweighs_a_failure_on_the_same_weights(known, passes, question):
    failed = evidence("audit", findings=[finding(question, False)])
    assert verdict([*known, failed, *passes]).permissions[USES[question]].status == "no"


@quickly
@given(known_so_far, st.data())
def test_neither_order_nor_repetition_nor_storing_changes_it(known, data):
    stored = [Evidence.model_validate_json(each.model_dump_json()) for each in known]
    assert ranks(data.draw(st.permutations([*known, *stored]))) == ranks(known)
    assert verdict(stored) == verdict(known)


@quickly
@given(known_so_far)
def test_each_use_is_allowed_no_more_than_the_one_before_and_says_why(known):
    answer = verdict(known)
    assert ranks(known) == sorted(ranks(known), reverse=True)
    assert answer.may_serve == (statuses(*known)[0] == "yes") == answer.text.startswith("It may be served")
    for (use, permission), line in zip(
        answer.permissions.items(), answer.text.splitlines()[-4:], strict=True
    ):
        assert line.startswith(f"{TITLES[use]}: {permission.status}.")
        assert bool(permission.reasons) == (permission.status != "yes")


@quickly
@given(st.integers(0, 40), st.integers(0, 40), st.data())
def test_pinning_wrong_pictures_earns_nothing(missed, lost, data):
    before = own(missed, lost)
    sets = []
    for each in before.sets:
        pins = data.draw(st.sets(st.sampled_from(list(each.files))))
        sets.append(
            each.measured_again({key: key in each.mistaken and key not in pins for key in each.files}, pins)
        )
    assert statuses(before.model_copy(update={"sets": tuple(sets), "inherited": True})) == statuses(before)


def test_nothing_is_allowed_without_a_test_and_each_open_question_has_its_command():
    assert statuses() == statuses(PASSED_AUDIT) == ["not tested"] * 4
    assert statuses(own()) == ["yes", "not tested", "not tested", "no"]
    assert statuses(own(), PASSED_AUDIT) == ["yes", "yes", "yes", "no"]
    assert statuses(own(is_gated=False)) == ["not tested"] * 4
    assert statuses(own(is_gated=False), PASSED_AUDIT) == ["yes"] * 4
    assert verdict([own()], Path("my run")).permissions["search"].command == "ovdu audit 'my run'"
    assert verdict([own(forget=9)]).permissions["answers"].command.startswith("ovdu check RUN")


def test_only_new_pictures_settle_a_doubt_or_an_inherited_failure():
    def checked(pictures, **options):
        return evidence("check", counted("forget", 0, pictures, **options))

    failed = evidence("check", counted("forget", 20, 40), inherited=True)
    assert statuses(own(forget=5), checked(10))[0] == statuses(own(), failed, checked(40))[0] == "yes"
    assert statuses(own(forget=5), checked(50, is_fresh=False))[0] == "not tested"
    for too_little in (own(forget=45), checked(39), checked(50, is_fresh=False)):
        assert statuses(own(), failed, too_little)[0] == "no"


def test_one_gates_test_does_not_speak_for_another():
    assert statuses(own(forget=5), own().model_copy(update={"about": ("neon",)}))[0] == "not tested"


def test_neither_a_lax_limit_nor_a_large_set_hides_a_failure():
    assert statuses(own(), evidence("check", counted("forget", 5, 40, limit=100)))[0] == "no"
    assert statuses(own(), evidence("check", counted("retain", 2, 10), counted("retain", 0, 500)))[0] == "no"
    assert statuses(own(), evidence("check", *[counted("retain", 1, 10)] * 4))[0] == "no"
    assert statuses(own(missed=4, lost=2))[0] == "yes"


@pytest.mark.parametrize("total", [250, 750, 1000, 3000])
def test_a_limit_is_met_at_exactly_its_value(total):
    for count in range(total + 1):
        if count * 1000 % total == 0:
            percent = float(f"{count * 1000 // total // 10}.{count * 1000 // total % 10}")
            assert (exceeds(count, total, percent), exceeds(count + 1, total, percent)) == (False, True)
