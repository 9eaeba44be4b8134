"""The rollout manager turns questions into scored groups, on all ranks together."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from reelrl.config import Settings
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import Engine, SamplingParams, WeightUpdate
from reelrl.envs.base import Env
from reelrl.errors import Interrupted, ReelError
from reelrl.event_loop import EventLoop
from reelrl.rollout.encoding import Encoder
from reelrl.rollout.exchange import assign_owners, make_groups
from reelrl.rollout.scheduler import OnReward, run_groups
from reelrl.rollout.session import GroupPrompts, SessionContext
from reelrl.types import Episode, Group, Question, Reward, RolloutBatch, Skip, derive_seed


class RolloutManager:
    """The RolloutManager wakes the engine with its weights, runs a batch of episodes, and puts it to sleep."""

    def __init__(
        self, engine: Engine, env: Env, encoder: Encoder, loop: EventLoop, ranks: Ranks, settings: Settings
    ) -> None:
        self._engine, self._env, self._encoder, self._loop = engine, env, encoder, loop
        self._ranks, self._settings = ranks, settings

    def collect(
        self,
        ranks: Ranks,
        weights: WeightUpdate | None,
        questions: Sequence[Question],
        params: SamplingParams,
        samples: int,
        key: int | str,
        on_reward: OnReward,
        greedy: bool = False,
    ) -> RolloutBatch:
        """Return the groups of all ranks. Each rank gives the same questions, and samples some of them.

        A sample's randomness depends on the run's seed, `key` (the step), its question's id and its number alone.
        With `greedy`, each group also gets a greedy episode. Without `weights`, the engine keeps those that it has.
        """
        settings, step = self._settings, key if isinstance(key, int) else None  # validation has a name for its key
        max_turns = (settings.eval.max_turns if step is None else None) or settings.rollout.max_turns
        params = replace(params, stop_text=self._encoder.toolbox.stop_text)
        shared = SessionContext(self._engine, self._encoder, self._loop, params, max_turns, step)

        def sample(own: list[Question]) -> list[list[Group] | Skip]:
            seeds = [[derive_seed(settings.train.seed, key, q.id, n) for n in range(samples)] for q in own]
            prompts = [GroupPrompts(shared) for _ in own]
            groups = self._loop.run(run_groups(self._env, shared, own, seeds, on_reward, prompts))
            if greedy:
                # These come afterwards, since the embedded engine decodes at one temperature at a time.
                cold = replace(shared, params=replace(params, temperature=0))
                seeds = [[derive_seed(settings.train.seed, key, q.id, "greedy")] for q in own]
                baselines = self._loop.run(run_groups(self._env, cold, own, seeds, on_reward, prompts))
                groups = [_with_greedy(group, baseline) for group, baseline in zip(groups, baselines, strict=True)]
            return [group if isinstance(group, Skip) else [group] for group in groups]

        try:
            if weights:
                self._engine.load_weights(weights)
            return make_groups(ranks, questions, self._owners(questions, params, samples), sample)
        except Interrupted:
            with suppress(ReelError):  # a server that won't sleep must not turn the stop into a failure
                self._engine.sleep()
            raise
        finally:
            self._engine.sleep()

    def prefetch(self, questions: Sequence[Question], params: SamplingParams, samples: int) -> None:
        """Start to decode and encode the prompts of this rank's part of the next `collect`."""
        owners = zip(questions, self._owners(questions, params, samples), strict=True)
        own = [question for question, owner in owners if owner == self._ranks.rank]
        self._encoder.prefetch_prompts(own, params.max_new_tokens)

    def _owners(self, questions: Sequence[Question], params: SamplingParams, samples: int) -> list[int]:
        return assign_owners(questions, self._settings.data, samples * params.max_new_tokens / 2, self._ranks.size)


def _with_greedy(group: Group | Skip, greedy: Group | Skip) -> Group | Skip:
    if isinstance(group, Skip):
        return group
    episode = Episode((), Reward(error=greedy.reason)) if isinstance(greedy, Skip) else greedy.episodes[0]
    return replace(group, greedy=episode)
