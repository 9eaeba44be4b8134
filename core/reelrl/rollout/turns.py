"""Play episodes to their end: a turn, the tools that it calls, and the next turn."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from reelrl.rollout.engine import Engine, Request, Sampling
from reelrl.rollout.prompts import Opening, Prompter
from reelrl.rollout.tools import Result, Scene
from reelrl.rollout.tools.formats import Written
from reelrl.threads import in_threads
from reelrl.types import Episode, Group, Prompt, StopReason, derive_seed

TOOL_THREADS = 8


@dataclass(frozen=True)
class _Sample:
    prompt: Prompt
    seed: int
    episode: Episode
    scene: Scene


def play(
    engine: Engine, prompter: Prompter, openings: Sequence[Opening], seeds: Sequence[Sequence[int]], sampling: Sampling
) -> list[Group]:
    """A group for each opening, with an episode for each of its seeds."""
    toolbox = prompter.toolbox
    sampling = replace(sampling, stop_text=toolbox.stop_text)
    with engine.keeping_prompts() if toolbox.tools else nullcontext():
        requests = [Request(opening.prompt, own) for opening, own in zip(openings, seeds, strict=True)]
        first_turns = engine.generate(requests, sampling)
        samples = [
            _Sample(opening.prompt, seed, episode, Scene(opening.question, opening.images, prompter.family.view_size))
            for opening, own, episodes in zip(openings, seeds, first_turns, strict=True)
            if toolbox.for_question(opening.question)
            for seed, episode in zip(own, episodes, strict=True)
        ]
        turn = 0
        while samples := _use_tools(prompter, samples, turn, sampling):
            turn += 1
            requests = [Request(s.prompt, [derive_seed(s.seed, turn)], s.episode) for s in samples]
            for sample, (reply,) in zip(samples, engine.generate(requests, sampling), strict=True):
                sample.episode.add_turn(reply)
    return [Group(o.question, o.prompt, episodes) for o, episodes in zip(openings, first_turns, strict=True)]


def _use_tools(prompter: Prompter, samples: list[_Sample], turn: int, sampling: Sampling) -> list[_Sample]:
    """Those that go on, each with its observation."""
    calling = [(sample, calls) for sample in samples if (calls := _calls(prompter, sample.episode))]
    if turn + 1 == prompter.settings.rollout.max_turns:
        for sample, _ in calling:
            sample.episode.stop_reason = StopReason.TURNS
        return []
    results = in_threads(lambda pair: prompter.toolbox.run(pair[0].scene, pair[1], turn), calling, TOOL_THREADS)
    for (sample, _), result in zip(calling, results, strict=True):
        sample.episode.calls += result.calls
        _observe(prompter, sample, result, sampling)
    return [sample for sample, _ in calling]


def _calls(prompter: Prompter, episode: Episode) -> list[Written]:
    if episode.stop_reason is not StopReason.END:
        return []
    return prompter.toolbox.format.find(prompter.family.tokenizer.decode(episode.last_turn))


def _observe(prompter: Prompter, sample: _Sample, result: Result, sampling: Sampling) -> None:
    family, episode, question = prompter.family, sample.episode, sample.scene.question
    encoded = family.encode_observation(question, result.message(family.plain_text), result.media, episode.ids[-1])
    length = len(sample.prompt) + len(episode.ids) + len(encoded)
    prompter.check_room(question, length, sampling.max_new_tokens, len(episode.observations) + 1)
    episode.observe(encoded, tuple(medium.describe() for medium in result.media))
    sample.scene.show(result.media)
