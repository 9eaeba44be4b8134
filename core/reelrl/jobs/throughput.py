"""Turn a step's tokens, operations and bytes into rates. They differ between repeats, so they are under `time/`."""

from collections.abc import Sequence

from reelrl.models.flops import peak_flops
from reelrl.runs.folder import Metrics
from reelrl.trainer.trainer import Trainer


class Throughput:
    """Throughput reports the tokens in a second, the model FLOPs utilisation (MFU) and the traffic between replicas."""

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self._trainers, policy = trainers, trainers[0].policy
        self._peak, self._ranks = peak_flops(policy.device, policy.dtype), trainers[0].ranks
        self._bytes_reported = self._ranks.bytes_between_replicas()

    def step_metrics(self, times: Metrics, tokens: float) -> Metrics:
        """Return the rates of the step that has just ended. A step that trained on nothing has no MFU."""
        earlier, self._bytes_reported = self._bytes_reported, self._ranks.bytes_between_replicas()
        own = sum(trainer.take_flops() for trainer in self._trainers), self._peak, self._bytes_reported - earlier
        flops, peak, sent = map(sum, zip(*self._ranks.world.all_gather_object(own), strict=True))
        metrics = {"time/tokens_per_s": tokens / times["time/step_s"]}
        if flops:
            metrics["time/mfu"] = flops / times["time/update_s"] / peak
        if sent:
            metrics["time/comm_bytes_per_s"] = sent / self._ranks.replicas.size / times["time/step_s"]
        return metrics
