"""Harbor's terminus-2, unmodified, trains a tiny model in bubblewrap."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from cluster import on_ranks, train_rank
from harbor_tasks import SAMPLES, agent_model, reply, write_task
from reelrl.config import load_settings
from reelrl.engines.embedded import EmbeddedEngine
from reelrl.errors import InputError
from reelrl.jobs import launch
from runs import lines, train
from scripted import ScriptedEngine

pytestmark = pytest.mark.harbor


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return agent_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def arguments(harbor, model, tmp_path):
    write_task(tmp_path / "tasks" / "text")
    image = write_task(tmp_path / "tasks" / "image", instruction="Make the file done. ![](/app/shape.png)")
    shutil.copy(SAMPLES / "shape-colour/environment/shape.png", image / "environment")
    return [
        f"model.path={model}",
        "model.device=cpu",
        f"data.train={tmp_path}/tasks",
        "rollout.samples=4",
        "rollout.max_turns=2",
        "rollout.max_new_tokens=32",
        "train.prompts_per_step=2",
        "train.save_freq=1",
        "train.lr=1e-3",
        "run.skip_checks=[release]",
        f"run.dir={tmp_path}/run",
    ]


def trials(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*/proxy_trajectory.json"))]


def test_terminus_trains_on_the_ids_that_it_sampled_and_resumes(arguments, tmp_path, monkeypatch):
    sampled, generate = set(), EmbeddedEngine.generate

    async def recording(self, context, params, seed):
        completion = await generate(self, context, params, seed)
        sampled.add((tuple(completion.span.all_tokens), completion.logprobs))
        return completion

    monkeypatch.setattr(EmbeddedEngine, "generate", recording)
    arguments += [f"data.val={tmp_path}/tasks", "train.test_freq=100"]
    first = train([*arguments, "train.steps=2"])
    history = train([*arguments, "train.steps=3"])
    assert [line["step"] for line in history] == [0, 1, 2, 3]
    assert history[: len(first)] == first
    assert all(line["reward/errors"] == 0 and line["tools/turns"] == 2 for line in history[1:])
    assert history[-1]["val/resolve_rate"] == history[-1]["val/reward"]
    for modality in ("text", "image"):  # the trainer saw the same context and pixels as the sampler
        assert max(line[f"logprob_gap/{modality}"] for line in history if f"logprob_gap/{modality}" in line) < 1e-4
    assert any(0 < line["reward/mean"] < 1 and line["grad_norm"] > 0 for line in history[1:])
    for step in (1, 2, 3):
        found = trials(tmp_path / f"run/trials/step_{step:06d}")
        assert len(found) == 8
        assert len({tuple(trial["branches"][0]["prompt_ids"]) for trial in found}) == 2  # a group shares its prompt
        for (branch,) in (trial["branches"] for trial in found):
            starts = [i for i, bit in enumerate(branch["mask"]) if bit and not (i and branch["mask"][i - 1])]
            assert len(starts) == 2
            for start in starts:
                end = [*branch["mask"], 0].index(0, start)
                tokens = (*branch["prompt_ids"], *branch["ids"][:end])
                assert (tokens, tuple(branch["logprobs"][start:end])) in sampled
        groups = lines(tmp_path / f"run/trajectories/train_{step:06d}.jsonl")
        trained = sorted(episode["ids"] for group in groups for episode in group["episodes"])
        assert trained == sorted(trial["branches"][0]["ids"] for trial in found)
    (tmp_path / "tasks/text/tests/test.sh").write_text("true")
    with pytest.raises(InputError, match=r"the content of data\.train"):
        train([*arguments, "train.steps=4"])


def test_two_ranks_with_a_lag_count_a_broken_task_and_resume(arguments, tmp_path):
    write_task(tmp_path / "tasks" / "text", test="true")
    arguments += ["rollout.lag=1", "rollout.samples=2", "reward.max_error_rate=0.9"]
    on_ranks(2, train_rank, [*arguments, "train.steps=1"], limit_s=240)
    history, _ = on_ranks(2, train_rank, [*arguments, "train.steps=2"], limit_s=240)
    assert [(line["reward/errors"], line["env/errors"]) for line in history] == [(2, 2), (2, 2)]
    broken = [trial["reward"] for trial in trials(tmp_path / "run/trials/step_000001") if trial["task"] == "text"]
    assert [(each["value"], "RewardFileNotFoundError" in each["error"]) for each in broken] == [(None, True)] * 2


def test_an_agent_that_runs_out_of_context_or_closes_its_terminal_is_verified(arguments, tmp_path, monkeypatch):
    scripts = {
        "CLOSES": [reply("touch done; exit", "ls", "ls", "ls", "ls")],
        "FILLS": [reply("touch done # " + "x" * 280)],
    }
    shutil.rmtree(tmp_path / "tasks")
    for name in scripts:
        write_task(tmp_path / "tasks" / name, instruction=name)
    tokenizer = AutoTokenizer.from_pretrained(load_settings(arguments).model.path)

    async def scripted(self, context, params, seed):
        turns = next(turns for name, turns in scripts.items() if name in tokenizer.decode(context.path[0].tokens))
        return await ScriptedEngine(tokenizer, turns).generate(context, params, seed)

    monkeypatch.setattr(EmbeddedEngine, "generate", scripted)
    arguments += [f"data.val={tmp_path}/tasks", "rollout.max_new_tokens=400", "rollout.context=3400"]
    metrics, _ = launch.evaluate(load_settings([*arguments, "harbor.agent_kwargs.enable_summarize=false"]))
    assert (metrics["val/resolve_rate"], metrics["val/reward_errors"], metrics["val/guard/stopped"]) == (1, 0, 1)
