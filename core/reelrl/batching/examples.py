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
    """An Example is one sequence to score or to train on."""

    spans: tuple[Span, ...]  # from the prompt to the last reply
    completions: tuple[Completion, ...]  # the replies among those spans whose tokens carry a loss
    advantage: Advantage = field(default=0.0, compare=False)  # one number, or one for each token of those replies
    weight: float = 1.0  # of each of its tokens in the loss
    index: EpisodeIndex = (0, 0)
    # These key the random numbers that an activation codec draws for the prompt's tokens, and for the others.
    prompt_seed: int = 0
    reply_seed: int = 0

    @classmethod
    def of(cls, episode: Episode, index: EpisodeIndex = (0, 0), weight: float = 1.0) -> "Example":
        """Make an example in which all of the episode's replies carry a loss."""
        return cls(tuple(episode.spans), episode.completions, weight=weight, index=index)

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
        if np.any(advantage) or not drop_zero_advantage:
            example, seed = Example.of(episode, index, weight), derive_seed(groups[index[0]].question.id)
            row = counts[index[0], example.prompt] = counts.get((index[0], example.prompt), -1) + 1
            examples.append(replace(example, advantage=advantage, prompt_seed=seed, reply_seed=derive_seed(seed, row)))
    return examples
