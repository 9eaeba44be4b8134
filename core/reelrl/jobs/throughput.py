"""Turn a step's tokens and operations into rates. Their names start with `time/`, as they differ between repeats."""

from collections.abc import Sequence

from reelrl.models.flops import peak_flops
from reelrl.runs.folder import Metrics
from reelrl.trainer.trainer import Trainer


class Throughput:
    """Throughput reports the tokens in a second and the model FLOPs utilisation (MFU), over all ranks."""

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self._trainers, policy = trainers, trainers[0].policy
        self._peak = peak_flops(policy.device, policy.dtype)

    def step_metrics(self, times: Metrics, tokens: float) -> Metrics:
        """Return the rates of the step that has just ended. A step that trained on nothing has no MFU."""
        own = sum(trainer.take_flops() for trainer in self._trainers), self._peak
        flops, peak = map(sum, zip(*self._trainers[0].ranks.world.all_gather_object(own), strict=True))
        metrics = {"time/tokens_per_s": tokens / times["time/step_s"]}
        return metrics | ({"time/mfu": flops / times["time/update_s"] / peak} if flops else {})
