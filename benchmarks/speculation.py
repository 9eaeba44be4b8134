"""Time the embedded engine with and without `rollout.speculate`, on the same requests, which give the same samples."""

import argparse
import time
from contextlib import ExitStack
from unittest.mock import patch

from reelrl.cli.options import prepare_libraries
from workloads import MODEL, TEXT

prepare_libraries()  # as the command does, before torch is imported

from reelrl.config import load_settings  # noqa: E402
from reelrl.engines.base import SamplingParams  # noqa: E402
from reelrl.engines.decoding import Decoder  # noqa: E402
from reelrl.engines.embedded import EmbeddedEngine  # noqa: E402
from reelrl.event_loop import EventLoop  # noqa: E402
from reelrl.models.families import load_family  # noqa: E402
from reelrl.models.policy import Policy  # noqa: E402
from reelrl.models.source import find_model  # noqa: E402
from reelrl.types import Message, Question  # noqa: E402

FUNCTION = """def summarise(orders):
    total = 0
    by_customer = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        total = total + amount
        by_customer[order["customer"]] = by_customer.get(order["customer"], 0) + amount
    largest = max(by_customer, key=by_customer.get)
    return {"total": total, "largest": largest, "customers": len(by_customer)}"""
EDIT = f"Rename the variable total to revenue, and write the whole function again.\n\n```python\n{FUNCTION}\n```"
TASKS = {"a story": TEXT.format(1), "editing a function": EDIT}
CASES = [("a story", 8, 1.0), *(("editing a function", *case) for case in ((8, 0.6), (2, 0.6), (1, 0.0)))]


def main(model: str, tokens: int, speculate: int) -> None:
    settings = load_settings([f"model.path={model}", "model.device=cpu"])
    source = find_model(settings.model)
    policy = Policy(source, load_family(source), settings)
    print("| task | samples | temperature | passes | seconds | speed-up | equal samples |\n" + "|---" * 7 + "|")
    for name, rows, temperature in CASES:
        prompt = policy.family.encode(Question("0", "benchmark", (Message("user", (TASKS[name],)),), (), None), [])
        params, runs = SamplingParams(tokens, temperature=temperature), []
        for drafts in (0, speculate):
            with ExitStack() as stack:
                decode = stack.enter_context(patch.object(Decoder, "decode", autospec=True, side_effect=Decoder.decode))
                rollout, loop = settings.rollout.model_copy(update={"speculate": drafts}), EventLoop(stack)
                engine, started = EmbeddedEngine(policy, rollout, loop), time.perf_counter()
                found = loop.run_all(engine.generate(prompt, params, seed) for seed in range(rows))
                runs.append((decode.call_count, time.perf_counter() - started, [each.span for each in found]))
        passes, seconds, samples = zip(*runs, strict=True)
        equal = sum(plain == drafted for plain, drafted in zip(*samples, strict=True))
        print(
            f"| {name} | {rows} | {temperature} | {passes[0]} → {passes[1]} | {seconds[0]:.1f} → {seconds[1]:.1f} "
            f"| {seconds[0] / seconds[1]:.2f}× | {equal} of {rows} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--speculate", type=int, default=6)
    main(**vars(parser.parse_args()))
