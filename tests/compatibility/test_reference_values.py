"""On fixed episodes, log-probs, losses and gradients equal those of commit f2df7a5 within 1e-4."""

import pytest
from recorded_cases import REFERENCE_CASES, job_of, results
from replay import assert_same_results, read_record, replay

from marks import slow
from runs import saved

QUICK = ("qwen3_vl", "multi_turn", "clipping")


@pytest.mark.parametrize("case", [case if case in QUICK else slow(case) for case in REFERENCE_CASES])
def test_a_step_on_fixed_episodes_gives_the_recorded_values(case, tmp_path):
    replies, expected = read_record(f"reference/{case}.json")
    replay([*REFERENCE_CASES[case], f"run.dir={tmp_path}"], replies, job_of(case))
    assert_same_results(results(tmp_path, 1, saved), expected, tolerance=1e-4)
