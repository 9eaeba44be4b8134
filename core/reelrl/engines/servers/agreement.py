"""Check that the servers answer as the trainer would: each reply's prompt and version, and some replies' log-probs."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from reelrl.config import Settings
from reelrl.engines.base import Request
from reelrl.engines.servers.http import ServerLost
from reelrl.engines.servers.server import Ask, Reply, Server
from reelrl.errors import Diverged, ReelError
from reelrl.models import scoring
from reelrl.models.model import Policy
from reelrl.types import Episode, Modality, Prompt

FLOAT32_GAP, HALF_GAP = 0.01, 0.25
AUDITED_SAMPLES = 4
NOT_FINITE = -9999.0  # how vLLM writes NaN


def check_replies(server: Server, ask: Ask, replies: Sequence[Reply], version: str) -> None:
    for reply in replies:
        if reply.finish not in ("stop", "length"):
            raise ServerLost(f"{server.url} gave up a request ({reply.finish})")
        if other := reply.versions - {version}:
            raise ServerLost(f"{server.url} answered from the weights {min(other)}, and not from {version}")
        if reply.prompt_length != len(ask.ids):
            raise ReelError(
                f"{server.url} made {reply.prompt_length} tokens of a prompt that has {len(ask.ids)} in the trainer, "
                "so it resizes or expands media itself; start it with `reelrl serve`"
            )
        if reply.prompt_ids not in (None, ask.ids):
            raise ReelError(f"{server.url} changed a prompt's ids by encoding them again; start it with `reelrl serve`")
        if len(reply.ids) != len(reply.logprobs) or len(reply.ids) > ask.budget or len(replies) != len(ask.seeds):
            raise ReelError(f"{server.url} gave other numbers of samples, ids or log-probs than asked; see its log")
        if not all(value is not None and value > NOT_FINITE for value in reply.logprobs):
            raise Diverged(f"{server.url} gives log-probs that are not finite; lower train.lr and start again")


@dataclass(frozen=True)
class _Witness:
    server: Server
    modality: Modality
    prompt: Prompt
    episodes: list[Episode]  # with a mask on the last turn alone
    temperature: float


class Audit:
    """Of one batch. It runs each server's first reply through the trainer, and the first of each modality and turn."""

    def __init__(self, policy: Policy, settings: Settings) -> None:
        self._policy, self._settings = policy, settings
        self._seen: set[object] = set()
        self._witnesses: list[_Witness] = []

    def add(self, server: Server, request: Request, turns: Sequence[Episode], temperature: float) -> None:
        keys = {server, (request.modality, bool(request.history and request.history.shown))}
        if keys <= self._seen or not (turns := [turn for turn in turns if turn.ids][:AUDITED_SAMPLES]):
            return
        self._seen |= keys
        before = request.history or Episode([], [], [], 0.0, turns[0].stop_reason)
        episodes = [
            replace(
                turn,
                ids=before.ids + turn.ids,
                mask=[False] * len(before.ids) + turn.mask,
                logprobs=[0.0] * len(before.ids) + turn.logprobs,
                observations=list(before.observations),
            )
            for turn in turns
        ]
        at = 1.0 if server.facts.raw else temperature or 1.0
        self._witnesses.append(_Witness(server, request.modality, request.prompt, episodes, at))

    def gaps(self) -> list[tuple[Modality, float]]:
        """The largest for each witness. It is their means that stop the run, since one token can be far out."""
        found = [(witness, self._differences(witness)) for witness in self._witnesses]
        wrong = [(witness, float(gaps.mean())) for witness, gaps in found if not gaps.mean() <= self._limit(witness)]
        for witness, gap in wrong:
            server = witness.server
            only_media = all(other.modality != "text" for other, _ in wrong)
            if only_media and any(other.modality == "text" and other.server is server for other, _ in found):
                cause = f"Text agrees, so it keeps vision features from stale weights; {server.stale_features}"
            else:
                cause = "It samples from stale weights, or another model's; let nothing else update it, and restart it"
                cause += f". If only media differ, {server.stale_features}" * only_media
            raise ReelError(
                f"{server.url} disagrees with the trainer: its log-probs after {witness.modality} are {gap:.3g} off on "
                f"average, and server.max_gap allows {self._limit(witness):.3g}. {cause}"
            )
        return [(witness.modality, float(gaps.max())) for witness, gaps in found]

    def _differences(self, witness: _Witness) -> torch.Tensor:
        with self._policy.head.unblocked() if witness.server.facts.raw else nullcontext():
            ours = scoring.logprobs(self._policy, witness.prompt, witness.episodes, witness.temperature)
        pairs = zip(ours, witness.episodes, strict=True)
        return torch.cat([(own.cpu() - torch.tensor(e.logprobs)).abs()[torch.tensor(e.mask)] for own, e in pairs])

    def _limit(self, witness: _Witness) -> float:
        exact = self._policy.model.dtype == torch.float32 and witness.server.facts.dtype == "float32"
        return self._settings.server.max_gap or (FLOAT32_GAP if exact else HALF_GAP) / min(1.0, witness.temperature)
