"""Which answer is found in a reply, given its thinking state and whether it was cut off."""

import json

import pytest
from transformers import AutoTokenizer

import tiny
from reelrl.rewards import Response
from reelrl.runs.trajectories import trajectory
from samples import question
from scoring import reward_of
from scripted import run_group


@pytest.mark.parametrize(
    ("text", "in_thinking", "is_cut", "answer", "reason"),
    [
        (r"Perhaps \boxed{4}. But wait", True, True, None, "it was cut off while thinking"),
        (r"<think>Perhaps \boxed{4}. But", False, True, None, "it was cut off while thinking"),
        (r"</think>\boxed{4}<think>Or", True, True, None, "it was cut off while thinking"),
        (r"\boxed{4}", True, False, None, "it never stopped thinking"),
        (r"\boxed{5}?</think>\boxed{4}", True, False, "4", None),
        (r"\boxed{5}?</think>\boxed{4} and th", True, True, "4", None),
        (r"\boxed{4}</think>", True, False, None, "its answer is empty"),
        (r"It is \boxed{4", False, True, None, "it was cut off inside its answer"),
        ("<answer>4", False, True, None, "it was cut off inside its answer"),
        ("The answer is 4", False, True, None, "it was cut off inside its answer"),
        ("The answer is 4. To see", False, True, "4.", None),
        (" 4.", False, True, "4.", None),
        ("I can't tell.", False, False, None, "it states no value of the right kind"),
    ],
)
def test_the_reward_records_the_answer_or_why_there_is_none(text, in_thinking, is_cut, answer, reason):
    reward = reward_of(Response(text, in_thinking, is_cut), "4")
    assert (reward.value, reward.answer, reward.no_answer) == (float(bool(answer)), answer, reason)


def test_a_working_that_is_cut_off_has_no_conclusion():
    working = "First there are 9 cups.\nTaking five away, we get 4"
    assert [reward_of(Response(working, is_truncated=is_cut), "4").value for is_cut in (False, True)] == [1, 0]


def test_options_that_only_the_prompt_lists_are_known_by_value():
    assert [reward_of(rf"\boxed{{{n}}}", "B", prompt="How many?\nA. 14\nB. 15").value for n in (15, 14)] == [1, 0]


@pytest.mark.parametrize("opens_thinking", [True, False])
def test_an_episode_knows_its_templates_thinking_state_and_keeps_special_tags(make_policy, tmp_path, opens_thinking):
    folder = tiny.build("llama", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>", "<answer>", "</answer>"], special_tokens=True)
    tokenizer.chat_template = tiny.TEMPLATE.replace("assistant:", "assistant:" + "<think>\n" * opens_thinking)
    tokenizer.save_pretrained(folder)
    policy, settings = make_policy(folder, "rollout.max_new_tokens=14")
    asked = question("Count them inside <think> tags.", answer="4")
    cut, whole = (
        run_group(policy, settings, asked, [turn]) for turn in (r"\boxed{4}, or is it", "5?</think><answer>4</answer>")
    )
    recorded = json.loads(trajectory(cut))["episodes"][0]["reward"]
    assert (recorded["value"], recorded["no_answer"]) == (
        (0, "it was cut off while thinking") if opens_thinking else (1, None)
    )
    assert (whole.episodes[0].text, whole.episodes[0].reward.value) == ("5?</think><answer>4</answer>", 1)
