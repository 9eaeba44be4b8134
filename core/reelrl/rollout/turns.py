"""Play episodes to their end: a turn, the tools that it calls, and the next turn."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from reelrl.rollout.engine import Engine, Request, Sampling
from reelrl.rollout.guard import Guard
from reelrl.rollout.prompts import Opening, Prompter
from reelrl.rollout.tools import Result, Scene
from reelrl.rollout.tools.formats import Written
from reelrl.threads import in_threads
from reelrl.types import Episode, Group, Medium, Note, Prompt, StopReason, derive_seed, recoveries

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
        requests = [
            Request(o.prompt, own, modality=o.question.modality) for o, own in zip(openings, seeds, strict=True)
        ]
        first_turns = _generate(engine, prompter.guard, requests, sampling)
        samples = [
            _Sample(opening.prompt, seed, episode, Scene(opening.question, opening.images, prompter.family.view_size))
            for opening, own, episodes in zip(openings, seeds, first_turns, strict=True)
            if toolbox.for_question(opening.question)
            for seed, episode in zip(own, episodes, strict=True)
        ]
        turn = 0
        while samples := _use_tools(prompter, samples, turn, sampling):
            turn += 1
            requests = [
                Request(s.prompt, [derive_seed(s.seed, turn)], s.episode, modality=s.scene.question.modality)
                for s in samples
            ]
            for sample, (reply,) in zip(samples, _generate(engine, prompter.guard, requests, sampling), strict=True):
                _add_turn(sample.episode, reply)
    return [
        Group(o.question, o.prompt, episodes, notes=o.notes) for o, episodes in zip(openings, first_turns, strict=True)
    ]


def _generate(engine: Engine, guard: Guard, requests: list[Request], sampling: Sampling) -> list[list[Episode]]:
    """The only way to the engine, so that no request asks for more than its context leaves."""
    requests = [replace(request, budget=guard.budget(len(request), sampling.max_new_tokens)) for request in requests]
    replies = engine.generate(requests, sampling)
    for request, turns in zip(requests, replies, strict=True):
        for turn in turns if request.budget != sampling.max_new_tokens else ():
            turn.notes.append(Note("lowered", f"{request.budget} new tokens after {len(request)}"))
            if turn.stop_reason is StopReason.LENGTH:
                turn.stop_reason = StopReason.CONTEXT
    return replies


def _add_turn(episode: Episode, reply: Episode) -> None:
    episode.notes += reply.notes
    if reply.ids:
        episode.add_turn(reply)
    else:  # a server may cut a reply to nothing. An episode has to end in the model's own tokens.
        episode.forget_observation()
        episode.notes.append(Note("left_out", "the engine gave no reply to it"))
        episode.stop_reason = StopReason.CONTEXT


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
    return [sample for sample, _ in calling if sample.episode.stop_reason is StopReason.END]


def _calls(prompter: Prompter, episode: Episode) -> list[Written]:
    if episode.stop_reason is not StopReason.END:
        return []
    return prompter.toolbox.format.find(prompter.family.tokenizer.decode(episode.last_turn))


def _observe(prompter: Prompter, sample: _Sample, result: Result, sampling: Sampling) -> None:
    family, episode, question = prompter.family, sample.episode, sample.scene.question
    message, before = result.message(family.plain_text), len(sample.prompt) + len(episode.ids)

    def encode(media: Sequence[Medium]) -> Prompt:
        return family.encode_observation(question, message, media, episode.ids[-1])

    fitted = prompter.guard.fit_observation(encode, result.media, before, sampling.max_new_tokens)
    episode.notes += result.notes + recoveries(result.media) + fitted.notes
    if fitted.encoded is None:
        episode.stop_reason = StopReason.CONTEXT
    else:
        episode.observe(fitted.encoded, tuple(medium.describe() for medium in fitted.media))
        sample.scene.show(fitted.media)
