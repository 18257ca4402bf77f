"""The bf16 check must fail when only decoding is wrong."""

import math
import sys

import pytest
from harness import FIXTURES, ROOT

sys.path.insert(0, str(ROOT / "tests"))
import check_fixture


def judge(fixture, spoil):
    """Judge the goldens themselves, once `spoil` has changed each of them."""
    cases = check_fixture.load_cases(FIXTURES / fixture)
    results = [case["expected"] for case in check_fixture.load_cases(FIXTURES / fixture)]
    for result in results:
        spoil(result)
    return check_fixture.compare_bf16(cases, results)


def drift(result):
    result["logprobs"][1:] = [value - 0.1 for value in result["logprobs"][1:]]


def wrong_second_token(result):
    result["token_ids"][1] += 1


def wrong_last_token(result):
    result["token_ids"][-1] += 1


def not_a_number(result):
    result["logprobs"][-1] = math.nan


def cut_short(result):
    result["token_ids"].pop()


@pytest.mark.parametrize(
    ("fixture", "spoil"),
    [
        ("longcat-aligned", drift),
        ("llama-tiny", drift),
        ("llama-tiny", wrong_second_token),
        ("longcat-aligned", wrong_last_token),
        ("longcat-aligned", not_a_number),
        ("longcat-aligned", cut_short),
    ],
)
def test_wrong_decoding_fails(fixture, spoil):
    with pytest.raises(check_fixture.Mismatch):
        judge(fixture, spoil)


def test_a_close_choice_may_go_either_way():
    def flip_a_close_choice(result):
        closest = min(result["margins"])
        if closest < 0.12:
            result["token_ids"][result["margins"].index(closest)] += 1

    assert "82 of 82" in judge("longcat-aligned", lambda result: None)
    assert "82 of 82" not in judge("longcat-aligned", flip_a_close_choice)
