"""Turn a trial's outcome into a reward, or into the reason why there is none."""

from reelrl.envs.harbor.messages import Outcome
from reelrl.types import Reward

TIMEOUTS = ("AgentTimeoutError", "TrialTimeout", "VerifierTimeoutError", "EnvironmentStartTimeoutError")
# An agent that ends in one of these ways has had its chance, so the verifier's word stands.
_AGENTS_OWN = (
    "AgentTimeoutError",
    "NonZeroAgentExitCodeError",
    "ContextLengthExceededError",
    "ContextWindowExceededError",
    "OutputLengthExceededError",
    "OutputTokenExceededError",
)
# What tmux tells terminus-2 after the model has closed its own terminal, as by typing `exit`.
_CLOSED_TERMINAL = ("no server running", "can't find session", "can't find pane", "server exited unexpectedly")


def reward_of(outcome: Outcome, key: str, was_refused: bool = False) -> Reward:
    """Return the verifier's reward. A task is resolved by a reward of 1 or more.

    `was_refused` says that the agent had used up its turns or its context, to which it may react with any exception.
    """
    has_closed_terminal = any(words in outcome.message for words in _CLOSED_TERMINAL)
    is_agents_own = outcome.exception in _AGENTS_OWN or has_closed_terminal
    if outcome.exception == "RewardFileNotFoundError":  # whose message names a temporary folder
        return Reward(error=f"{outcome.exception}: tests/test.sh must always write /logs/verifier/reward.txt")
    if outcome.exception and not is_agents_own and not (was_refused and outcome.rewards):
        return Reward(error=outcome.problem)
    if not (rewards := outcome.rewards):
        return Reward(error="the verifier gave no reward" + f", after {outcome.problem}" * bool(outcome.exception))
    if key not in rewards and len(rewards) > 1:
        return Reward(error=f"the verifier gave {', '.join(rewards):.200}, and no {key}; set harbor.reward_name")
    key = key if key in rewards else next(iter(rewards))
    parts = {name: float(value) for name, value in rewards.items() if name != key}
    return Reward(float(rewards[key]), float(rewards[key] >= 1), parts)
