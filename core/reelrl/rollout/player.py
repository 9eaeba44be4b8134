"""Play groups of episodes against an environment, in waves of as many sessions as it has room for."""

import logging
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from reelrl.engines.base import Engine, Sampling
from reelrl.envs.openenv.client import Environment, Failed, Lost, NoRoom, Session, Unreachable
from reelrl.rollout.prompts import Opening, Prompter
from reelrl.rollout.turns import play
from reelrl.threads import in_threads
from reelrl.types import Episode, Group, Note, Question, Reward, Skip, StopReason

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Seat:
    """One episode of a group."""

    question: Question
    seed: int
    openings: list[tuple[Question, Opening | Skip]]  # the group's different first observations
    opening: Opening | None = None
    episode: Episode | None = None
    notes: list[Note] = field(default_factory=list)

    def fail(self, reason: str, ending: StopReason) -> None:
        self.opening, self.episode = (
            None,
            Episode([], [], [], 0.0, ending, reward=Reward(error=reason), notes=self.notes),
        )


class Player:
    def __init__(self, environment: Environment, engine: Engine, prompter: Prompter, ranks: int) -> None:
        self._environment, self._engine, self._prompter = environment, engine, prompter
        self._ranks, self._sessions = ranks, max(1, environment.settings.env.workers // ranks)
        self._has_warned = False

    def play(self, questions: list[Question], seeds: list[list[int]], sampling: Sampling) -> list[Group | Skip]:
        groups = []
        for question, own in zip(questions, seeds, strict=True):
            openings: list[tuple[Question, Opening | Skip]] = []
            groups.append([_Seat(question, seed, openings) for seed in own])
        waiting = deque(seat for seats in groups for seat in seats)
        while waiting:
            wave = [waiting.popleft() for _ in range(min(self._sessions, len(waiting)))]
            with ExitStack() as stack:
                self._play(self._seat(stack, wave, sampling), sampling)
            waiting.extendleft(reversed([seat for seat in wave if not seat.episode]))
        return list(map(_group, groups))

    def _seat(self, stack: ExitStack, wave: list[_Seat], sampling: Sampling) -> list[tuple[_Seat, Session]]:
        """Those that have a session and a prompt. It waits for the server only while it gives none."""
        reason, is_full = "", False
        # A full server may be serving each of the other ranks in turn.
        for _ in self._environment.patiently(lambda: self._ranks if is_full else 1):  # noqa: B023
            seated, is_up = [], False
            for seat, (session, found) in zip(wave, list(in_threads(self._reset, wave, len(wave))), strict=True):
                if isinstance(found, Unreachable):
                    reason, is_full = self._note_refusal(found), isinstance(found, NoRoom)
                    continue
                is_up = True
                stack.enter_context(closing(session))
                if self._plays_again(seat, found):
                    continue
                if isinstance(found, Failed):
                    seat.fail(str(found), found.ending)
                elif self._open(seat, found, sampling):
                    seated.append((seat, session))
            if is_up:
                return seated
        raise self._environment.gone(reason)

    def _reset(self, seat: _Seat) -> tuple[Session, Question | Failed]:
        session, is_kept = Session(self._environment, seat.question), False
        try:
            question, is_kept = session.reset(self._prompter.family.plain_text), True
            return session, question
        except Failed as error:
            return session, error
        finally:
            if not is_kept:
                session.close()

    def _plays_again(self, seat: _Seat, outcome: object) -> bool:
        if again := isinstance(outcome, Lost) and len(seat.notes) < self._environment.settings.env.replays:
            seat.notes.append(Note("replayed", str(outcome)))
        return again

    def _note_refusal(self, error: Unreachable) -> str:
        if not self._has_warned:
            self._has_warned = True
            remedy = "episodes wait their turn" if isinstance(error, NoRoom) else "waiting for it"
            log.warning(f"{self._environment.url} gave no session, so {remedy}: {error}")
        return str(error)

    def _open(self, seat: _Seat, observed: Question, sampling: Sampling) -> bool:
        """Episodes that start alike share one prompt."""
        if not (opening := next((opening for seen, opening in seat.openings if seen == observed), None)):
            (opening,) = self._prompter.open([observed], sampling.max_new_tokens)
            seat.openings.append((observed, opening))
        if isinstance(opening, Skip):
            seat.fail(opening.reason.removeprefix(f"{observed.origin}: "), StopReason.ERROR)
            return False
        seat.opening = opening
        return True

    def _play(self, seated: list[tuple[_Seat, Session]], sampling: Sampling) -> None:
        alike: dict[int, list[tuple[_Seat, Session]]] = {}
        for seat, session in seated:
            alike.setdefault(id(seat.opening), []).append((seat, session))
        openings = [pairs[0][0].opening for pairs in alike.values() if pairs[0][0].opening]
        seeds = [[seat.seed for seat, _ in pairs] for pairs in alike.values()]
        worlds = [[session for _, session in pairs] for pairs in alike.values()]
        played = play(self._engine, self._prompter, openings, seeds, sampling, worlds)
        for pairs, group in zip(alike.values(), played, strict=True):
            for (seat, session), episode in zip(pairs, group.episodes, strict=True):
                if self._plays_again(seat, session.failure):
                    continue
                episode.earn(session.reward)
                episode.notes += seat.notes
                seat.episode = episode


def _group(seats: list[_Seat]) -> Group | Skip:
    episodes = [seat.episode for seat in seats if seat.episode]
    if not (first := next((seat.opening for seat in seats if seat.opening), None)):
        return Skip(seats[0].question, f"{seats[0].question.origin}: {episodes[0].reward.error}")
    for seat, episode in zip(seats, episodes, strict=True):
        episode.prompt = seat.opening.prompt if seat.opening and seat.opening is not first else None
    notes = [note for _, own in seats[0].openings if isinstance(own, Opening) for note in own.notes]
    return Group(first.question, first.prompt, episodes, notes=notes, is_observed=True)
