"""The verdict, on runs whose truth is known."""

import json
from collections import Counter

import numpy as np
import pytest

from made_up_runs import answers, made_up
from reelrl.errors import InputError
from reelrl.evidence import intervals
from reelrl.evidence.criteria import Criteria
from reelrl.evidence.recorded import Arm, RecordedRun, ValidationScores, read_arms
from reelrl.evidence.verdict import judge
from reelrl.files import write_json, write_text
from releases import edit_json, reelrl

ARM, BAND = "compress.gradients.method=powersgd", 0.05


def verdict(*folders, **criteria):
    return judge(read_arms(folders), Criteria(**criteria))


@pytest.fixture
def pair(tmp_path):
    """A control that goes from 0.4 to 0.8, and an arm that ends `loss` lower."""

    def make(loss=0.0, questions=3000, **arm):
        random = np.random.default_rng(0)
        hard = random.random(questions)
        start = answers(random, hard, 0.4)
        control = made_up(
            tmp_path / "control", {0: start, 10: answers(random, hard, 0.6), 20: answers(random, hard, 0.8)}
        )
        return control, made_up(tmp_path / "arm", {0: start, 20: answers(random, hard, 0.8 - loss)}, ARM, **arm)

    return make


def test_a_control_that_got_worse_is_not_told_to_add_questions(tmp_path):
    found = verdict(made_up(tmp_path / "control", {0: np.ones(40), 4: np.arange(40) % 2}))
    (learned,) = [finding for finding in found.arms[0].findings if "its own start" in finding.message]
    assert "and fell; check the reward" in learned.message and learned.questions_needed is None


class InMemory(RecordedRun):
    def __init__(self, folder, by_step):
        super().__init__(folder)
        self._by_step, self.validations = by_step, dict.fromkeys(by_step)

    def scores(self, step):
        return ValidationScores(
            self._by_step[step].mean(), len(self._by_step[step]), dict(enumerate(self._by_step[step]))
        )


def simulated(folder, trials, questions, loss, gain=0.4, seeds=1, spread=0.0):
    """How often each verdict comes. `spread` is the deviation of a seed's true accuracy."""
    random, found = np.random.default_rng(questions), Counter()
    folders = [made_up(folder / str(seed), {0: 0, 2: 0}, f"train.seed={seed}", questions=1) for seed in range(seeds)]
    for _ in range(trials):
        hard = random.random(questions)
        start = answers(random, hard, 0.8 - gain)
        arms = [
            Arm(
                name,
                [InMemory(f, {0: start, 2: answers(random, hard, end + spread * random.normal())}) for f in folders],
            )
            for name, end in (("control", 0.8), ("arm", 0.8 - loss))
        ]
        found[judge(arms, Criteria()).verdict] += 1
    print(questions, loss, gain, seeds, dict(found))
    return {name: count / trials for name, count in found.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("questions", "options"),
    [
        (10, {"loss": BAND}),
        (100, {"loss": BAND}),
        (500, {"loss": BAND}),
        (2000, {"loss": BAND}),
        (500, {"loss": 0, "gain": 0}),
        (500, {"loss": BAND, "seeds": 3, "spread": 0.02}),
    ],
)
def test_a_false_pass_is_rare(tmp_path, questions, options):
    """At the worst truth that must not pass: a loss of just the band, or a control that learnt nothing."""
    assert simulated(tmp_path, 300, questions, **options).get("PASS", 0) <= 0.05


@pytest.mark.slow
def test_enough_questions_decide_both_ways(tmp_path):
    assert simulated(tmp_path, 50, 2000, loss=0) == {"PASS": 1}
    assert simulated(tmp_path, 50, 2000, loss=2 * BAND) == {"FAIL": 1}


def test_as_many_questions_as_it_asks_for_mostly_decide(pair, tmp_path):
    found = verdict(*pair(questions=60)).as_json()
    assert (
        found["verdict"] == "INCONCLUSIVE" and f"About {found['questions_needed']:,} questions" in found["reasons"][0]
    )
    assert simulated(tmp_path, 50, found["questions_needed"], loss=0)["PASS"] >= 0.7


def test_agreement_on_a_few_questions_proves_nothing():
    assert intervals.paired([dict.fromkeys("abcdefghij", 0.0)]).half_width > 0.15


def test_short_runs_on_few_questions_are_inconclusive(tmp_path):
    control = made_up(
        tmp_path / "dense", {0: 0.208, 25: 0.192, 50: 0.213, 75: 0.188, 100: 0.254}, steps=102, questions=30
    )
    ema = made_up(
        tmp_path / "ema",
        {0: 0.183, 25: 0.2, 50: 0.229, 75: 0.217, 100: 0.2125},
        ARM,
        steps=99,
        questions=30,
        status="failed",
    )
    lookahead = made_up(
        tmp_path / "lookahead", {25: 0.2}, ARM, "train.lr=1", steps=50, questions=30, status="interrupted"
    )
    found = verdict(control, ema, lookahead, tmp_path / "beta0", floor=0.1)
    assert found.verdict == "INCONCLUSIVE" and [arm.step for arm in found.arms] == [100, 100, 25, None]
    assert [arm.labels for arm in found.arms] == [
        [],
        ["cut short at step 99 of 102", "validated only from the checkpoint of step 100"],
        ["cut short at step 50 of 102"],
        ["not run"],
    ]
    reasons = "\n".join(found.reasons)
    assert all(words in reasons for words in ("did not beat its own start", "wider than the band", "in place of 30"))


@pytest.mark.parametrize(
    ("change", "criterion"),
    [
        ({"grad_norm": None}, "finite"),
        ({"entropy": float("inf")}, "finite"),
        ({"updates/nonfinite": 1}, "finite"),
        ({"response_length": 41}, "length"),
    ],
)
def test_a_fatal_finding_wins_over_too_few_questions(pair, change, criterion):
    found = verdict(*pair(questions=20, each_step=lambda step: change if step in (11, 12) else {}))
    assert found.verdict == "FAIL" and [f.criterion for f in found.arms[1].findings if f.is_fatal] == [criterion]


def test_one_long_step_is_no_collapse(pair):
    assert verdict(*pair(each_step=lambda step: {"response_length": 99} if step in (11, 13) else {})).verdict == "PASS"


def growing(step):
    return {"response_length": 30 + 4 * step, "response_cut": 0.02}


@pytest.mark.parametrize(
    "each_step",
    [
        growing,  # only validation shows the gain
        lambda step: growing(step) | {"reward/mean": 0.4 + step / 50, "response_cut": step / 200},
        lambda step: growing(step) | {"reward/mean": 0.5 + 0.2 * (-1) ** step},
        lambda step: growing(step) | {"response_cut": 0.9 * (step == 18)},
        lambda step: {"response_length": 300, "reward/mean": 0.8} if step > 10 else {},
    ],
    ids=["flat reward", "rising reward", "noisy reward", "one step is cut", "a jump that pays"],
)
def test_responses_may_grow_as_the_policy_learns(pair, each_step):
    assert verdict(*pair(each_step=each_step)).verdict == "PASS"


@pytest.mark.parametrize(
    ("change", "sign", "lenient"),
    [
        (
            lambda step: {"response_cut": 0.6 * (step > 16)},
            "102 at step 18, and 60% of the responses",
            {"cut_rise": 0.7},
        ),
        (lambda step: {"reward/mean": 0.9 if 5 < step < 14 else 0.6}, "reward fell by 0.30", {"reward_drop": 0.4}),
    ],
)
def test_growth_that_does_harm_is_a_runaway(pair, change, sign, lenient):
    runs = pair(each_step=lambda step: growing(step) | change(step))
    assert verdict(*runs).verdict == "FAIL" and sign in verdict(*runs).reasons[0]
    assert verdict(*runs, **lenient).verdict == "PASS"


def test_growth_that_gains_nothing_is_a_runaway(tmp_path):
    found = verdict(made_up(tmp_path, {0: [1, 0], 20: [0, 1]}, each_step=growing))
    assert found.verdict == "FAIL" and "the reward did not rise" in found.reasons[0]


def test_other_failures_come_after_inconclusive(pair):
    assert verdict(*pair(questions=20), floor=0.99).verdict == "INCONCLUSIVE"
    assert verdict(*pair(), floor=0.99).verdict == "FAIL"
    assert verdict(*pair(each_step=lambda step: {"reward/mean": 0.2})).verdict == "FAIL"
    assert verdict(*pair(each_step=lambda step: {"reward/mean": 0.2}), reward_band=None).verdict == "PASS"


def test_a_mirror_counts_only_where_it_is_configured(pair):
    control, arm = pair()
    assert "mirror" not in {finding.criterion for judged in verdict(control, arm).arms for finding in judged.findings}
    edit_json(arm / "run.json", lambda record: record["settings"]["mirror"].update(url="s3://a"))
    for steps, outcome in (([10], "FAIL"), ([10, 20], "PASS")):
        write_json(arm / "mirror.json", {"steps": steps})
        assert verdict(control, arm).verdict == outcome


def test_runs_on_other_questions_are_not_paired(pair):
    for folder in (folders := pair()):
        edit_json(folder / "run.json", lambda record, name=folder.name: record.update(digests={"data.val": name}))
    assert "validated on different data" in verdict(*folders).reasons[0]


def test_seeds_make_one_arm_and_widen_its_interval(tmp_path):
    random, folders = np.random.default_rng(0), []
    hard = random.random(3000)
    for name, ends in (("none", (0.8, 0.8, 0.8)), ("bf16", (0.72, 0.8, 0.88))):
        for seed, end in enumerate(ends):
            scores = {0: answers(random, hard, 0.4), 2: answers(random, hard, end)}
            folders.append(
                made_up(tmp_path / f"{name}{seed}", scores, f"train.seed={seed}", f"compress.gradients.method={name}")
            )
    found = verdict(*folders)
    assert [arm.seeds for arm in found.arms] == [[0, 1, 2]] * 2 and "it takes more seeds" in found.reasons[0]


@pytest.mark.slow
def test_the_command_writes_both_files_and_exits_by_the_verdict(pair, tmp_path):
    assert json.loads(reelrl("verdict", *pair(), "--json", cwd=tmp_path))["verdict"] == "PASS"
    write_text(tmp_path / "criteria.yaml", "band: 0.04")
    assert "Verdict: FAIL" in reelrl("verdict", *pair(loss=0.1), "--criteria=criteria.yaml", cwd=tmp_path, code=1)
    text = (tmp_path / "verdict.md").read_text()
    assert "| compress.gradients.method | none | powersgd |" in text and f"reelrl train {ARM}" in text
    assert json.loads((tmp_path / "verdict.json").read_text())["criteria"]["band"] == 0.04


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("criteria.yaml", "bnad: 1", "did you mean band?"),
        ("criteria.yaml", "band: 5%", "band is not valid"),
        ("criteria.yaml", "format: 2", "upgrade"),
        ("arm/metrics.jsonl", '{"step": "a"}\n', "not a step with numbers"),
        ("arm/trajectories/val_000020.jsonl", '{"id": \n', "line 1 is damaged"),
        ("control/metrics.jsonl", "", "give the control's run folder first"),
    ],
)
def test_bad_input_is_named(pair, tmp_path, name, content, message):
    folders = pair(questions=5)
    write_text(tmp_path / "criteria.yaml", "")
    write_text(tmp_path / name, content)
    with pytest.raises(InputError, match=message):
        judge(read_arms(folders), Criteria.read(tmp_path / "criteria.yaml"))


@pytest.mark.slow
def test_a_validation_that_was_copied_in_part_is_refused(tmp_path):
    good, bad = np.ones(500), np.arange(500) < 250
    runs = [made_up(tmp_path / name, {0: 0 * good, 4: last}) for name, last in (("a", good), ("b", bad))]
    path = runs[1] / "trajectories/val_000004.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:250]))
    assert "has 250 of that validation's 500 questions" in reelrl("verdict", *runs, "--out", tmp_path, code=2)
    path.unlink()
    (runs[1] / "run.json").unlink()
    output = reelrl("verdict", *runs, tmp_path / "typo", "--out", tmp_path, code=1)
    assert "has no run.json" in output and "typo does not exist" in output


@pytest.mark.parametrize("name", ["a", "at"])
def test_a_reason_names_its_arm_even_if_it_starts_with_the_same_letters(pair, name):
    control, arm = pair(loss=0.2)
    (reason,) = verdict(control, arm.rename(arm.with_name(name))).reasons
    assert reason.startswith(f"{name}: at step 20 it differs")
