"""Read the episode browser's filter from a URL, and turn it into SQL for the index."""

from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from pydantic import BaseModel, ConfigDict, Field

Place = tuple[int, str, int]  # a group's step, split and line; the browser lists them from the largest down
PROBLEMS = {
    "no_answer": "no answer",
    "cut": "cut off",
    "reward_error": "a failed reward",
    "tool_error": "a failed tool call",
}

EVIDENCE = {  # for a finding, the filter that shows the episodes behind it
    "no_reward_signal": "split=train",
    "answers_not_extracted": "problem=no_answer",
    "replies_cut": "problem=cut",
    "tools_failing": "problem=tool_error",
    "rewards_failing": "problem=reward_error",
}


class EpisodeFilter(BaseModel):
    """An EpisodeFilter chooses episodes. Its fields are the parameters of the browser's URL."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    split: Literal["train", "val"] | None = None
    min_step: int | None = None
    max_step: int | None = None
    source: str | None = None
    modality: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    stop_reason: str | None = None
    problem: Literal["no_answer", "cut", "reward_error", "tool_error"] | None = None
    text: str | None = None
    question: str | None = None  # its id
    before: Annotated[str, Field(pattern=r"^\d{1,9}-(train|val)-\d{1,9}$")] | None = None  # where a further page starts

    def query(self, **changes: Any) -> str:
        """Return the URL parameters of this filter, with some changes."""
        return urlencode({key: value for key, value in (self.model_dump() | changes).items() if value is not None})

    @property
    def start(self) -> Place | None:
        """Return the place after which the page starts."""
        if not self.before:
            return None
        step, split, line = self.before.split("-")
        return int(step), split, int(line)

    def covers(self, step: int, split: str) -> bool:
        """Return whether a trajectory file may hold a match."""
        in_range = (self.min_step or 0) <= step and (self.max_step is None or step <= self.max_step)
        return in_range and self.split in (None, split) and (not self.start or (step, split) <= self.start[:2])

    def sql(self) -> tuple[str, dict[str, Any]]:
        """Return a condition on the tables `groups` and `episodes`, and its parameters. It leaves out `text`."""
        conditions = {
            "source": "source = :source",
            "question": "question_id = :question",
            "modality": "modality = :modality",
            "min_reward": "reward >= :min_reward",
            "max_reward": "reward <= :max_reward",
            "stop_reason": "stop_reason = :stop_reason",
            "problem": "stop_reason IN ('length', 'context')" if self.problem == "cut" else str(self.problem),
        }
        values = self.model_dump(exclude_none=True)
        return " AND ".join(["1", *(condition for key, condition in conditions.items() if key in values)]), values
