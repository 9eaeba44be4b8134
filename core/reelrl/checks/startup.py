"""Check everything that can be checked before the model loads."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial

from reelrl.algo.plugins import load_plugins
from reelrl.checks.inputs import Inputs, Job, JobData
from reelrl.config import Settings
from reelrl.config.schema import CriticSettings, RewardSettings
from reelrl.config.schema.objective import GROUP_RELATIVE
from reelrl.data.data_warnings import log_data_warnings
from reelrl.data.dataset import Dataset
from reelrl.data.manifest import Split
from reelrl.data.stream import Stream
from reelrl.data.turns import assistant_turns
from reelrl.envs.openenv.connection import OpenEnvServer
from reelrl.envs.tools import open_tools
from reelrl.errors import InputError, count
from reelrl.models.source import find_model
from reelrl.rewards import Scorer
from reelrl.types import Question

log = logging.getLogger(__name__)


@contextmanager
def checked_inputs(settings: Settings, job: Job) -> Iterator[Inputs]:
    """Yield the job's inputs, or raise the first problem with them."""
    check_settings(settings, job)
    plugins = load_plugins(settings.objective) if job == "train" else {}
    with ExitStack() as stack:
        data = open_data(stack, settings, job)
        model = find_model(settings.model)
        for split, dataset in data.sets.items():
            if (checked := data.checked[split]) < len(dataset):
                log.info(f"checked {checked:,} of {len(dataset):,} {split} rows; the rest are checked when drawn")
        yield Inputs(job, settings if job == "eval" else with_steps(settings, data), data, model, stack, plugins)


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
    if job == "train" and settings.rollout.samples < 2 and settings.objective.advantage in GROUP_RELATIVE:
        raise InputError("rollout.samples is 1, and advantages compare the samples of a group; set it to 2 or more")
    filters_ties = settings.train.refill_rounds and (settings.train.filter_low, settings.train.filter_high) == (
        None,
        None,
    )
    if job == "train" and settings.rollout.samples == 1 and filters_ties:
        raise InputError("a group of one has zero variance, so all would be replaced; set train.refill_rounds=0")
    if job == "train" and settings.objective.advantage != "ppo" and settings.critic != CriticSettings():
        log.warning("the critic's settings are not used, because objective.advantage is not ppo")
    elif job == "train" and settings.critic.warmup_steps >= settings.train.steps and not settings.train.data_epochs:
        log.warning("critic.warmup_steps covers all of train.steps, so the policy never learns")
    if job == "sft" and settings.env.url:
        raise InputError("an environment has no replies to teach; unset env.url for `reelrl sft`")
    if job == "eval" and settings.env.url and not settings.env.val_episodes:
        raise InputError("env.val_episodes is 0, so there is nothing to score; raise it")
    if job == "sft" and (settings.compress.activations.method != "none" or settings.compress.anchor.enabled):
        raise InputError("the activation codecs and the anchor are for RL; turn them off for `reelrl sft`")
    if job == "train" and settings.compress.anchor.enabled:
        train = settings.train
        updates = train.steps * train.epochs_per_step * train.prompts_per_step // train.mini_batch
        if settings.compress.anchor.cadence > updates and not train.data_epochs:
            log.warning(
                f"compress.anchor.cadence is over the run's {count(updates, 'optimizer step')}, "
                "so the anchor never runs"
            )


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
    scorer, tools = stack.enter_context(closing(Scorer(settings.reward))), stack.enter_context(open_tools(settings))
    scorer.set_run(settings)
    media: set[str] = set()
    checked = {s: data.check(partial(_check_question, job, s, settings, scorer, media)) for s, data in sets.items()}
    scorer.check_sources({source for dataset in sets.values() for source in dataset.rows_by_source})
    scorer.check_columns()
    return JobData(sets, scorer, tools, media, checked)


def _check_question(
    job: Job, split: Split, settings: Settings, scorer: Scorer, media: set[str], question: Question
) -> None:
    """Check that the job can use the question, and add its kinds of media to `media`."""
    media.update(medium.kind for medium in question.media)
    log_data_warnings(question)
    if job == "sft":
        assistant_turns(question, settings.sft.reply)
    elif question.reply and str(question.answer) not in question.reply.text:
        _warn_once("some rows end in an assistant turn, which only SFT uses; RL asks the question before it")
    if job != "sft" or (split == "val" and question.answer is not None):
        scorer.check(question)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
