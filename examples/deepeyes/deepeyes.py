"""DeepEyes (arXiv 2505.14362) pays for using a tool, but only if the answer is right."""

from typing import Any

import reelrl


def reward(
    ground_truth: Any, extra_info: dict[str, Any], turns: list[reelrl.Turn], tool_calls: list[reelrl.ToolCall]
) -> dict[str, float]:
    """Score the last reply's answer, a call that returned a result, and the tags that are left open."""
    accuracy = reelrl.rule_score(turns[-1], ground_truth, extra_info)
    tool = float(accuracy > 0.5 and any(call.error is None for call in tool_calls))
    is_malformed = any(turn.reply.count("<answer>") != turn.reply.count("</answer>") for turn in turns)
    score = 0.8 * accuracy + 1.2 * tool - 0.2 * is_malformed
    return {"score": score, "acc": accuracy, "tool": tool, "format": -float(is_malformed)}
