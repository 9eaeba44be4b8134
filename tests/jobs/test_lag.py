"""With `rollout.lag`, neither timing nor a stop changes a result. Tools and rewards here sleep for unseeded times."""

import json
import shutil
from itertools import count
from signal import SIGKILL, SIGTERM

import pytest

from cluster import launch, on_ranks, signalled_rank, train_rank
from marks import zero
from reelrl.errors import InputError, ReelError
from runs import assert_same_metrics, lines, outcome, signalled, train
from samples import mixed_rows, write_rows

pytestmark = pytest.mark.slow
TOOLS = ["rollout.max_turns=2", "rollout.max_new_tokens=4", "tools.describe=false", "tools.unit=thousandths"]
TOOLS += ["tools.use=[zoom, toy_tools:crop_video]", "tools.workers=2", "train.prompts_per_step=2"]
DELAYED = [*TOOLS, "reward.function=toy_tools:slow_reward", "reward.workers=2"]
LAGS = pytest.mark.parametrize("lag", [1, 2])


@pytest.fixture(scope="module")
def unbroken():
    return {}


@pytest.fixture
def lagged(run_arguments, mixed_shard, tmp_path, unbroken, lag):
    """Return the arguments for the folder `run`, and the outcome that they must have."""
    settings = [*DELAYED, f"rollout.lag={lag}", "train.steps=5", "train.save_freq=2", "train.mini_batch_prompts=1"]
    settings += [f"data.val={mixed_shard}", "data.max_val_rows=2", "train.test_freq=3", "rollout.speculate=2"]
    if lag not in unbroken:
        train(run_arguments("unbroken", *settings, model="qwen3_vl+tools"))
        unbroken[lag] = outcome(tmp_path / "unbroken")
    return run_arguments("run", *settings, model="qwen3_vl+tools"), unbroken[lag]


def sampled(folder, step):
    groups = lines(folder / f"trajectories/train_{step:06d}.jsonl")
    return [(group["id"], episode["ids"], episode["logprobs"]) for group in groups for episode in group["episodes"]]


def saved_files(folder, step):
    return {path.name for path in (folder / f"checkpoints/global_step_{step}").iterdir()}


@LAGS
def test_two_runs_are_equal_and_so_is_one_that_gets_more_steps(lagged, tmp_path, lag):
    arguments, expected = lagged
    train([*arguments, "train.steps=3"])  # it validates there anyway
    history = train(arguments)[1:]
    assert outcome(tmp_path / "run") == expected
    assert [line["rollout/staleness"] for line in history] == [min(step, lag) for step in range(5)]
    assert all(line["grad_norm"] > 0 for line in history) and sum(line["tools/calls"] for line in history) > 5
    for line in history:
        assert 0 <= line["time/sampler_idle_s"] < line["time/step_s"] > line["time/trainer_idle_s"] >= 0


@LAGS
def test_each_step_is_sampled_by_the_weights_from_lag_steps_earlier(run_arguments, tmp_path, lag):
    """The reference is a run without lag, whose weights stay those of one checkpoint."""
    last, kept = lag + 3, ["train.save_freq=1", "train.keep_checkpoints=0"]
    history = train(run_arguments("run", f"rollout.lag={lag}", f"train.steps={last}", *kept))
    for version, steps in ((0, range(1, lag + 2)), (1, [lag + 2]), (2, [last])):
        start = [f"run.branch_from={tmp_path}/run/checkpoints/global_step_{version}"] * bool(version)
        train(run_arguments(f"v{version}", "train.lr=0", f"train.steps={last}", *start))
        for step in range(version + 1, last + 1):
            assert (sampled(tmp_path / "run", step) == sampled(tmp_path / f"v{version}", step)) == (step in steps)
    fresh, stale = history[0], history[-1]
    assert fresh["correction/ratio_std"] < 1e-4 < 1e-3 < stale["correction/ratio_std"]
    assert stale["correction/effective_share"] < fresh["correction/effective_share"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("lag", "kills"),
    [
        (1, [("backward", 6), ("os.rename /checkpoints/.global_step_4", 1)]),
        (2, [("val_000003", 1), ("adam", 5)]),
    ],
)
def test_killed(lagged, tmp_path, kills):
    arguments, expected = lagged
    for event, number in kills:
        assert signalled(arguments, SIGKILL, event, number) == -SIGKILL
    train(arguments)
    assert outcome(tmp_path / "run") == expected


@pytest.mark.exhaustive
@LAGS
@pytest.mark.parametrize(("signal", "event"), [(SIGKILL, "os.rename"), (SIGTERM, "adam")])
def test_stopped_before_each_file_appears_and_at_each_optimizer_step(lagged, tmp_path, signal, event):
    (arguments, expected), further = lagged, []
    if signal == SIGTERM:  # in the last step it cuts short the sampling for a later one, which only that step shows
        train([*arguments, *(further := ["train.steps=6"]), f"run.dir={tmp_path}/longer"])
        expected = outcome(tmp_path / "longer")
    for number in count(1):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        if signalled(arguments, signal, event, number) == 0:
            break
        train([*arguments, *further])
        assert outcome(tmp_path / "run") == expected, f"stopped at event {number}"
    assert number > 8


@pytest.fixture
def gated(run_arguments, tmp_path):
    """Return a function that gives the arguments of a run whose reward fails for step 4's rows, until `mend` exists."""
    (tmp_path / "gated.py").write_text(
        "import pathlib\n"
        "def compute_score(solution_str, extra_info):\n"
        f"    assert extra_info['index'] < 9 or pathlib.Path('{tmp_path}/mend').exists()\n"
        "    return len(set(solution_str))\n"
    )
    rows = [row | {"extra_info": {"index": index}} for index, row in enumerate(mixed_rows(tmp_path))]
    settings = [f"data.train={write_rows(tmp_path / 'gated.parquet', rows)}", "data.shuffle=false", "train.steps=5"]
    settings += [f"reward.function={tmp_path}/gated.py:compute_score", "train.prompts_per_step=3"]
    return lambda name, *more: run_arguments(name, *settings, *more)


@pytest.mark.parametrize(
    ("lag", "more"),
    [(1, ["model.lora.rank=2", "objective.kl_coef=0.1"]), (2, ["model.dtype=bfloat16", "model.freeze_vision=false"])],
)
def test_sampling_that_fails_is_repeated_from_the_same_weights(gated, tmp_path, lag, more):
    arguments = gated("run", f"rollout.lag={lag}", *more)
    with pytest.raises(ReelError, match="rewards failed"):
        train(arguments)
    assert "engine.safetensors" in saved_files(tmp_path / "run", 4 - lag)
    (tmp_path / "mend").touch()
    train(arguments)
    train(gated("unbroken", f"rollout.lag={lag}", *more))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize("lag", [1])
def test_sigterm_does_not_wait_for_the_sampling(lagged, tmp_path):
    arguments, expected = lagged
    assert signalled(arguments, SIGTERM, "adam", 5) == 128 + SIGTERM
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "interrupted"
    assert saved_files(tmp_path / "run", 3) & {"engine.safetensors", "rollouts.safetensors"}
    train(arguments)
    assert outcome(tmp_path / "run") == expected


def test_only_a_branch_that_changes_nothing_takes_its_parents_rollouts(run_arguments, tmp_path):
    settings = ["rollout.lag=1", "train.steps=3", "train.save_freq=1", "train.keep_checkpoints=0"]
    train(run_arguments("parent", *settings))
    settings.append(f"run.branch_from={tmp_path}/parent/checkpoints/global_step_1")
    same, other = train(run_arguments("same", *settings)), train(run_arguments("other", *settings, "train.lr=1e-4"))
    assert [[line["rollout/staleness"] for line in history[-2:]] for history in (same, other)] == [[1, 1], [0, 1]]
    assert sampled(tmp_path / "same", 3) == sampled(tmp_path / "parent", 3)


def test_a_damaged_file_of_rollouts_is_refused(run_arguments, tmp_path):
    train(run_arguments("run", "rollout.lag=1", "train.steps=1"))
    with (tmp_path / "run/checkpoints/global_step_1/rollouts.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(InputError, match=r"rollouts\.safetensors is missing or damaged"):
        train(run_arguments("run", "rollout.lag=1"))


@pytest.mark.parametrize("backend", ["parallel.backend=fsdp2", zero(3)])
def test_two_ranks_stop_together_and_one_rank_can_go_on(run_arguments, tmp_path, backend):
    """Refills and ReMax's greedy episodes also run on the background thread, with collectives of their own."""

    def arguments(name):
        settings = ["rollout.lag=2", "train.steps=4", "train.refill_rounds=1", "objective.greedy_baseline=true"]
        settings += ["reward.function=toy_rewards:flat_on_text", "parallel.replicas=1", backend]
        return run_arguments(name, *settings)

    expected = on_ranks(2, train_rank, arguments("unbroken"))[0]
    assert launch(2, signalled_rank, arguments("run"), 1, SIGTERM, "adam", 2)[0] == [128 + SIGTERM] * 2
    shutil.copytree(tmp_path / "run", tmp_path / "alone")
    on_ranks(2, train_rank, arguments("run"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert_same_metrics(train(arguments("alone")), expected, skip=("time/", "comm/", "logprob_gap/", "correction/"))
