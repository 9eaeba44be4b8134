"""Time steps of three-turn tool episodes, and count how much of their contexts the engine prefills.

SmolVLM2-256M was not taught to call tools, so each reply that ends by itself is taken as a call of the zoom tool.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from reelrl.cli.options import prepare_libraries
from workloads import MODEL, Workload

prepare_libraries()  # as the command does, before torch is imported

from reelrl.config import load_settings  # noqa: E402
from reelrl.engines import prefix_cache  # noqa: E402
from reelrl.engines.embedded import EmbeddedEngine  # noqa: E402
from reelrl.envs.tools.formats import CallFormat  # noqa: E402
from reelrl.jobs import launch  # noqa: E402

WORKLOAD = Workload("one image", 1, 256, new_tokens=256, natural=True)
TOOLS = ["tools.use=zoom", "tools.format=grounding", "tools.unit=fraction", "tools.describe=false"]


def crop(call_format: Any, reply: str) -> list[str]:
    """Return a call whose box depends on the reply, so that the episodes see different crops."""
    corner = len(reply) % 50 / 100
    return [json.dumps({"bbox_2d": [corner, corner, corner + 0.5, corner + 0.5], "source": "original_image"})]


def main(folder: Path, steps: int) -> None:
    WORKLOAD.write(folder, steps)
    settings = [*WORKLOAD.settings(folder), *TOOLS, f"model.path={MODEL}", "model.device=cpu", "rollout.max_turns=3"]
    settings += [f"reward.function={Path(__file__).with_name('measure.py')}:reward", "reward.workers=1"]
    settings += [f"train.steps={steps}", "train.save_freq=0", f"run.dir={folder}/run"]
    with (
        patch.object(CallFormat, "find", crop),
        patch.object(prefix_cache, "prefill", wraps=prefix_cache.prefill) as prefill,
        patch.object(EmbeddedEngine, "generate", autospec=True, side_effect=EmbeddedEngine.generate) as generate,
    ):
        launch.train(load_settings(settings))
    metrics = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    for key in ("time/step_s", "time/rollout_s", "time/update_s", "response_length", "tools/calls", "tools/errors"):
        print(f"{key}: {median(step[key] for step in metrics):.1f}")
    prefilled = sum(context.end - past.length for *_, past, context in (call.args for call in prefill.call_args_list))
    contexts = sum(call.args[1].end for call in generate.call_args_list)
    print(f"{generate.call_count} turns with {contexts:,} tokens of context, of which {prefilled:,} were prefilled")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().steps)
