"""Measure the weight deltas of the demo's training, in bfloat16 at a rate of 1e-6.

The embedded engine samples. After each optimizer step, the delta is encoded and applied by the code that
`server.transport=delta` runs. At the end, the patched files are compared with the run's export.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from reelrl.config import load_settings
from reelrl.engines.servers.delta.snapshot import Snapshot
from reelrl.engines.servers.delta.store import WeightStore
from reelrl.files import file_digest
from reelrl.jobs import launch
from reelrl.jobs.export import export
from reelrl.trainer.trainer import Trainer

BASE = Path(__file__).parents[1] / "commands/base.yaml"
SETTINGS = ["model.dtype=bfloat16", "train.lr=1e-6", "train.save_freq=20", "train.test_freq=0", "data.val=null"]


class Meter:
    """A Meter keeps a store up to date with the trainer, and records the size of each delta."""

    def __init__(self, store: WeightStore) -> None:
        self.store, self.snapshot, self.sizes, self.trained_bytes = store, None, [], 0

    def step(self, trainer: Trainer, optimizer_step, *arguments, **options):
        if not self.snapshot:
            self.snapshot = Snapshot("0", trainer.policy.model.config.to_json_string(), self.buckets(trainer, True))
            self.store.apply(self.snapshot.whole())
            self.trained_bytes = sum(t.nbytes for bucket in self.buckets(trainer, False) for t in bucket.values())
        result = optimizer_step(trainer, *arguments, **options)
        self.snapshot.advance(str(len(self.sizes) + 1), self.buckets(trainer, False))
        self.store.apply(self.snapshot.delta)
        self.sizes.append(sum(map(len, self.snapshot.delta)))
        print(f"delta {len(self.sizes)}: {self.sizes[-1] / 1e6:.2f} MB", flush=True)
        return result

    @staticmethod
    def buckets(trainer: Trainer, everything: bool):
        return trainer.weights().merged_buckets(everything)


def digests(folder: Path) -> list[str]:
    return [file_digest(file) for file in sorted(folder.glob("*.safetensors"))]


def measure(folder: Path, more: list[str]) -> None:
    with ExitStack() as stack:
        meter, step = Meter(WeightStore(stack, folder / "server")), Trainer.optimizer_step
        with patch.object(Trainer, "optimizer_step", lambda trainer, *a, **k: meter.step(trainer, step, *a, **k)):
            launch.train(load_settings([str(BASE), *SETTINGS, f"run.dir={folder / 'run'}", *more]))
        whole, trained = sum(meter.snapshot.file_sizes), meter.trained_bytes
        print(f"The model has {whole / 1e6:.1f} MB, of which {trained / 1e6:.1f} MB are trained.")
        print("| delta | size | smaller than the trained weights | smaller than the model |\n" + "|---" * 4 + "|")
        sizes = meter.sizes
        for name, size in {f"mean of {len(sizes)}": fmean(sizes), "largest": max(sizes), "last": sizes[-1]}.items():
            print(f"| {name} | {size / 1e6:.2f} MB | {trained / size:.0f}× | {whole / size:.0f}× |", flush=True)
        export(folder / "run", folder / "export", None, "bfloat16", 1 << 30)
        if digests(Path(meter.store.status().folder)) != digests(folder / "export"):
            sys.exit("the server's files differ from the export")
        print("The server's safetensors files equal the export's, byte for byte.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="More settings, as key=value.")
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), parser.parse_args().settings)
