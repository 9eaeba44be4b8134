"""Turn scored groups into training examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from reelrl.algo.advantages import Advantage
from reelrl.algo.losses import token_weights
from reelrl.config.schema import Aggregation
from reelrl.types import Completion, Episode, Group, Span, derive_seed

EpisodeIndex = tuple[int, int]  # the group's place in the step, and the episode's place in the group


@dataclass(frozen=True)
class Example:
    """An Example is one sequence to score or to train on: an episode, or one branch of it."""

    spans: tuple[Span, ...]  # from the prompt to the last reply
    completions: tuple[Completion, ...]  # the replies among those spans whose tokens carry a loss
    advantage: Advantage = field(default=0.0, compare=False)  # one number, or one for each token of those replies
    weight: float = 1.0  # of each of its tokens in the loss
    index: EpisodeIndex = (0, 0)
    # These key the random numbers that an activation codec draws for the prompt's tokens, and for the others.
    prompt_seed: int = 0
    reply_seed: int = 0
    branch: int = 0
    # Where its completions' tokens stand among all that the episode sampled.
    token_indices: NDArray[np.int64] | slice = field(default_factory=lambda: slice(None), compare=False)

    @classmethod
    def of(cls, episode: Episode, index: EpisodeIndex = (0, 0), weight: float = 1.0) -> "Example":
        """Make an example of an episode with one branch, in which all replies carry a loss."""
        return cls(tuple(episode.spans), episode.completions, weight=weight, index=index)

    @classmethod
    def of_branches(cls, episode: Episode, index: EpisodeIndex, weight: float) -> list["Example"]:
        """Make an example of each branch, so that every sampled token carries its loss once."""
        if len(turns := episode.branch_turns) <= 1:
            return [cls.of(episode, index, weight)]
        ends = np.cumsum([len(completion.span.tokens) for completion in episode.completions])
        by_turn = np.split(np.arange(ends[-1]), ends[:-1])
        return [
            replace(cls.of(branch, index, weight), branch=n, token_indices=np.concatenate([by_turn[t] for t in own]))
            for n, (branch, own) in enumerate(zip(episode.branches, turns, strict=True))
        ]

    @property
    def prompt(self) -> Span:
        return self.spans[0]

    def has_loss(self, blocked: frozenset[int]) -> NDArray[np.bool_]:
        """Return, for each token of the completions, whether it carries a loss. One in `blocked` does not."""
        tokens = [token for completion in self.completions for token in completion.span.tokens]
        return np.isin(tokens, list(blocked), invert=True)


def build_examples(
    groups: Sequence[Group],
    advantages: Mapping[EpisodeIndex, Advantage],
    aggregation: Aggregation,
    max_length: int,
    drop_zero_advantage: bool,
) -> list[Example]:
    """Return the examples of one mini-batch, which consists of the episodes that `advantages` names.

    An episode that is dropped for its zero advantage still counts in the others' weights.
    """
    episodes = [groups[group].episodes[sample] for group, sample in advantages]
    weights = token_weights([episode.response_length for episode in episodes], aggregation, max_length)
    examples, counts = [], dict[tuple[int, Span], int]()
    for (index, advantage), episode, weight in zip(advantages.items(), episodes, weights, strict=True):
        if drop_zero_advantage and not np.any(advantage):
            continue
        seed = derive_seed(groups[index[0]].question.id)
        for example in Example.of_branches(episode, index, weight):
            own = advantage[example.token_indices] if isinstance(advantage, np.ndarray) else advantage
            row = counts[index[0], example.prompt] = counts.get((index[0], example.prompt), -1) + 1
            examples.append(replace(example, advantage=own, prompt_seed=seed, reply_seed=derive_seed(seed, row)))
    return examples
