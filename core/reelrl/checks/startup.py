"""Check everything that can be checked before the model loads."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial

from reelrl.algo.plugins import load_plugins, with_built_in_names
from reelrl.checks.ground_truth import unrouted_box
from reelrl.checks.inputs import Inputs, Job, JobData
from reelrl.config import Settings
from reelrl.config.functions import named_functions
from reelrl.config.schema import CriticSettings, RewardSettings
from reelrl.config.schema.objective import GROUP_RELATIVE
from reelrl.data.data_warnings import log_data_warnings
from reelrl.data.dataset import Dataset
from reelrl.data.manifest import Split
from reelrl.data.stream import Stream
from reelrl.data.tasks import task_folder
from reelrl.data.turns import assistant_turns
from reelrl.envs.function import load_env
from reelrl.envs.harbor.defaults import with_agent_defaults
from reelrl.envs.harbor.runner import TrialRunner
from reelrl.envs.openenv.connection import OpenEnvServer
from reelrl.envs.tools import open_tools
from reelrl.errors import InputError, count
from reelrl.files import joint_digest
from reelrl.models.source import find_model
from reelrl.rewards import Scorer
from reelrl.runs.checkpoint import newest_checkpoint
from reelrl.runs.folder import RunFolder
from reelrl.types import Question
from reelrl.user_code import function_digest
from reelrl.user_code.imports import pinned_sources
from reelrl.user_code.passed import is_missing

_KEYWORDS = {  # how the Python API takes each function
    "objective.advantage": "advantage=...",
    "objective.loss": "loss=...",
    "env.function": "env=...",
    "reward.function": "reward=...",
    "tools.use": "{'tools.use': [...]}",
}
_LISTS = ("reward.functions", "tools.use")
log = logging.getLogger(__name__)


@contextmanager
def checked_inputs(settings: Settings, job: Job) -> Iterator[Inputs]:
    """Yield the job's inputs, or raise the first problem with them."""
    with pinned_sources(), ExitStack() as stack:
        check_settings(settings, job)
        plugins = load_plugins(settings.objective) if job == "train" else {}
        data = open_data(stack, settings, job)
        settings = with_agent_defaults(settings) if data.harbor else settings
        model = find_model(settings.model)
        for split, dataset in data.sets.items():
            if (checked := data.checked[split]) < len(dataset):
                log.info(f"checked {checked:,} of {len(dataset):,} {split} rows; the rest are checked when drawn")
        settings = settings if job == "eval" else with_steps(settings, data)
        yield Inputs(job, settings, data, model, stack, plugins, _source_digests(settings, data))


def _source_digests(settings: Settings, data: JobData) -> dict[str, str]:
    """Hash the environment, the rewards and the tools, of those that the job has loaded."""
    digests = {"env.function": function_digest(settings.env.function)} if settings.env.function else {}
    if data.scorer.function_digest:
        digests["reward.function"] = data.scorer.function_digest
    if data.tools and (tools := named_functions(settings).get("tools.use")):
        digests["tools.use"] = joint_digest(map(function_digest, tools)) if tools[1:] else function_digest(tools[0])
    return digests


def with_steps(settings: Settings, data: JobData) -> Settings:
    """Return the settings with `train.data_epochs` turned into steps."""
    train = settings.train
    if not train.data_epochs:
        return settings
    if not (steps := len(data.sets["train"]) // train.prompts_per_step * train.data_epochs):
        raise InputError(
            f"data.train has {count(len(data.sets['train']), 'row')}, which is less than a step; "
            "lower train.prompts_per_step, or unset train.data_epochs"
        )
    steps = min(steps, train.steps) if "steps" in train.model_fields_set else steps
    return settings.model_copy(update={"train": train.model_copy(update={"steps": steps})})


def check_settings(settings: Settings, job: Job) -> None:
    """Raise an error for settings that can't work in this job, and warn of those that have no effect."""
    _check_functions(settings, job)
    if (settings.eval.max_turns or 1) > 1 and settings.rollout.max_turns == 1:
        raise InputError("eval.max_turns is above 1, and rollout.max_turns=1 turns further turns off; raise that too")
    trains_on_one_sample = job == "train" and settings.rollout.samples == 1
    if trains_on_one_sample and with_built_in_names(settings.objective).advantage in GROUP_RELATIVE:
        raise InputError("rollout.samples is 1, and advantages compare the samples of a group; set it to 2 or more")
    filters_ties = settings.train.filter_low is None and settings.train.filter_high is None
    if trains_on_one_sample and settings.train.refill_rounds and filters_ties:
        raise InputError("a group of one has zero variance, so all would be replaced; set train.refill_rounds=0")
    if job == "train" and settings.objective.advantage != "ppo" and settings.critic != CriticSettings():
        log.warning("the critic's settings are not used, because objective.advantage is not ppo")
    elif job == "train" and settings.critic.warmup_steps >= settings.train.steps and not settings.train.data_epochs:
        log.warning("critic.warmup_steps covers all of train.steps, so the policy never learns")
    if job == "train" and settings.rollout.engine == "embedded" and settings.server.transport != "folder":
        log.warning("server.transport is not used, because rollout.engine is embedded")
    if job == "sft" and settings.env.url:
        raise InputError("an environment has no replies to teach; unset env.url for `reelrl sft`")
    if job == "eval" and settings.env.url and not settings.env.val_episodes:
        raise InputError("env.val_episodes is 0, so there is nothing to score; raise it")
    if job == "sft" and (settings.compress.activations.method != "none" or settings.compress.anchor.enabled):
        raise InputError("the activation codecs and the anchor are for RL; turn them off for `reelrl sft`")
    if job == "train" and settings.compress.anchor.enabled:
        updates = settings.train.optimizer_steps
        if settings.compress.anchor.cadence > updates and not settings.train.data_epochs:
            log.warning(
                f"compress.anchor.cadence is over the run's {count(updates, 'optimizer step')}, "
                "so the anchor never runs"
            )


def _check_functions(settings: Settings, job: Job) -> None:
    """Refuse the functions of an earlier call of the Python API that this job needs, and load the environment."""
    missing = {
        key: spec
        for key, specs in named_functions(settings).items()
        for spec in specs
        if is_missing(spec) and (job == "train" or not key.startswith("objective."))
    }
    if missing:
        call, folder = "evaluate" if job == "eval" else job, str(settings.run.folder)
        keywords = ", ".join(_KEYWORDS[key] for key in sorted(missing, key=lambda key: key != "tools.use"))
        branch = job == "train" and newest_checkpoint(RunFolder(settings.run.folder).checkpoints)
        keys = [
            "reward.functions" if key == "reward.function" and settings.reward.functions else key for key in missing
        ]
        raise InputError(
            f"{' and '.join(missing.values())} came from Python, and a run never stores "
            f"a function; call reelrl.{call}({folder!r}, {keywords}), or move each to a file and give "
            + " ".join(f"{key}=[FILE.py:NAME,...]" if key in _LISTS else f"{key}=FILE.py:NAME" for key in keys)
            + (f" run.branch_from={branch.path} run.dir=NEW_FOLDER" if branch else "")
        )
    load_env(settings.env)


def open_data(stack: ExitStack, settings: Settings, job: Job) -> JobData:
    """Open the job's data sets or its environment, and check the first `data.check_rows` rows of each split."""
    if settings.env.url:
        environment, scorer = OpenEnvServer(settings), stack.enter_context(closing(Scorer(RewardSettings())))
        return JobData({}, scorer, [], {"image"} if environment.fields.images else set(), {}, environment)
    training = job != "eval"
    wanted: dict[Split, bool] = {
        "train": training,
        "val": not training or bool(settings.data.has_val and settings.train.test_freq),
    }
    sets = {split: Dataset(settings.data, split) for split in wanted if wanted[split]}
    if training:
        Stream(sets["train"], settings.data, settings.train.seed)  # checks data.weights
    harbor = None
    if any(dataset.has_tasks for dataset in sets.values()):
        if job == "sft":
            raise InputError("Harbor tasks have no replies to teach; give `reelrl sft` conversations")
        settings, harbor = with_agent_defaults(settings), stack.enter_context(closing(TrialRunner(settings.harbor)))
    scorer, tools = stack.enter_context(closing(Scorer(settings.reward))), stack.enter_context(open_tools(settings))
    scorer.set_run(settings)
    media: set[str] = set()
    checked = {s: data.check(partial(_check_question, job, s, settings, scorer, media)) for s, data in sets.items()}
    scorer.routes.check_sources({source for dataset in sets.values() for source in dataset.rows_by_source})
    scorer.check_columns()
    return JobData(sets, scorer, tools, media, checked, harbor=harbor)


def _check_question(
    job: Job, split: Split, settings: Settings, scorer: Scorer, media: set[str], question: Question
) -> None:
    """Check that the job can use the question, and add its kinds of media to `media`."""
    media.update(medium.kind for medium in question.media)
    log_data_warnings(question)
    if task_folder(question):
        return
    if job == "sft":
        assistant_turns(question, settings.sft.reply)
    elif question.reply and str(question.answer) not in question.reply.text:
        _warn_once("some rows end in an assistant turn, which only SFT uses; RL asks the question before it")
    if settings.env.function and not (settings.reward.routes or settings.reward.all_functions):
        return  # the environment may give its own reward, and need no ground truth
    if job != "sft" or (split == "val" and question.answer is not None):
        scorer.check(question)
        if note := unrouted_box(scorer, question):
            _warn_once(f"some rows have {note}")


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
