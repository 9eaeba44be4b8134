"""Play episodes to their end: a turn, what its tools or its environment answer, and the next turn."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from reelrl.engines.base import Engine, Request, Sampling
from reelrl.envs.tools import Scene, ToolWorld
from reelrl.envs.world import Result, Turn, World
from reelrl.rollout.guard import Guard
from reelrl.rollout.prompts import Opening, Prompter
from reelrl.threads import in_threads
from reelrl.types import Episode, Group, Medium, Note, Prompt, StopReason, derive_seed, recoveries

TOOL_THREADS = 8


@dataclass(frozen=True)
class _Sample:
    opening: Opening
    seed: int
    episode: Episode
    world: World


def play(
    engine: Engine,
    prompter: Prompter,
    openings: Sequence[Opening],
    seeds: Sequence[Sequence[int]],
    sampling: Sampling,
    worlds: Sequence[Sequence[World]] | None = None,
) -> list[Group]:
    """A group for each opening, with an episode for each of its seeds. Their worlds are by default the tools."""
    sampling = replace(sampling, stop_text=prompter.toolbox.stop_text)
    threads = sum(map(len, worlds)) if worlds else TOOL_THREADS
    worlds = worlds or [_tool_worlds(prompter, opening, len(own)) for opening, own in zip(openings, seeds, strict=True)]
    with engine.keeping_prompts() if any(worlds) else nullcontext():
        requests = [
            Request(o.prompt, own, modality=o.question.modality) for o, own in zip(openings, seeds, strict=True)
        ]
        first_turns = _generate(engine, prompter.guard, requests, sampling)
        samples = [
            _Sample(opening, *parts)
            for opening, *own in zip(openings, seeds, first_turns, worlds, strict=True)
            for parts in zip(*own, strict=False)  # none without worlds
        ]
        turn = 0
        while samples := _respond(prompter, samples, turn, sampling, threads):
            turn += 1
            requests = [
                Request(s.opening.prompt, [derive_seed(s.seed, turn)], s.episode, modality=s.opening.question.modality)
                for s in samples
            ]
            for sample, (reply,) in zip(samples, _generate(engine, prompter.guard, requests, sampling), strict=True):
                _add_turn(sample.episode, reply)
    for episode in (episode for episodes in first_turns for episode in episodes):
        episode.text = prompter.family.tokenizer.decode(episode.ids, skip_special_tokens=True)
    return [
        Group(o.question, o.prompt, episodes, notes=o.notes) for o, episodes in zip(openings, first_turns, strict=True)
    ]


def _tool_worlds(prompter: Prompter, opening: Opening, count: int) -> list[World]:
    toolbox, question = prompter.toolbox, opening.question
    scenes = (Scene(question, opening.images, prompter.family.view_size) for _ in range(count))
    return [ToolWorld(toolbox, scene) for scene in scenes] if toolbox.for_question(question) else []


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


def _respond(
    prompter: Prompter, samples: list[_Sample], number: int, sampling: Sampling, threads: int
) -> list[_Sample]:
    """Those that go on, each with its observation."""
    decode, is_last = prompter.family.tokenizer.decode, number + 1 == prompter.settings.rollout.max_turns

    def turn(episode: Episode) -> Turn:
        ids, is_cut = episode.last_turn, episode.stop_reason is not StopReason.END
        return Turn(number, decode(ids), decode(ids, skip_special_tokens=True), is_cut, is_last)

    # An episode with fewer observations than turns got no reply to its last.
    turns = [(s, turn(s.episode)) for s in samples if s.episode.ids and len(s.episode.observations) == number]
    going_on = []
    for (sample, _), result in zip(turns, in_threads(lambda t: t[0].world.respond(t[1]), turns, threads), strict=True):
        sample.episode.calls += result.calls
        sample.episode.stop_reason = result.ending or sample.episode.stop_reason
        if result.goes_on and _observe(prompter, sample, result, sampling):
            going_on.append(sample)
    return going_on


def _observe(prompter: Prompter, sample: _Sample, result: Result, sampling: Sampling) -> bool:
    """Whether there was room for it."""
    family, episode = prompter.family, sample.episode
    message, before = result.message(family.plain_text), len(sample.opening.prompt) + len(episode.ids)

    def encode(media: Sequence[Medium]) -> Prompt:
        return family.encode_observation(sample.opening.question, message, media, episode.ids[-1])

    fitted = prompter.guard.fit_observation(encode, result.media, before, sampling.max_new_tokens)
    episode.notes += result.notes + recoveries(result.media) + fitted.notes
    if fitted.encoded is None:
        episode.stop_reason = StopReason.CONTEXT
        return False
    episode.observe(fitted.encoded, tuple(medium.describe() for medium in fitted.media))
    sample.world.show(fitted.media)
    return True
