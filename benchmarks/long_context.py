"""Measure the peak memory of one `reelrl train` step on long episodes, with Qwen3's 151,936-token vocabulary.

The model is tiny, so what is measured is what grows with length. The logits of one reply of 68,000 tokens would take
41 GB in float32. An episode is a prompt and a reply in the ratio 40 to 68, and a step has two that share their prompt.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from measure import run_python, run_reelrl

VOCABULARY = 151_936
TEMPLATE_TOKENS = 19  # that the chat template adds; the tiny tokenizer has one token for each byte
SHORTEST = 108  # tokens in the episode whose peak stands for the libraries and the model
TESTS = Path(__file__).parents[1] / "tests/support"


def train(folder: Path, tokens: int) -> tuple[dict[str, Any], float]:
    """Return the metrics of one step, and the process's peak resident memory in GB."""
    prompt = tokens * 40 // 108
    pq.write_table(pa.table({"prompt": ["x" * (prompt - TEMPLATE_TOKENS)]}), folder / "rows.parquet")
    settings = [f"model.path={folder / 'model'}", "model.device=cpu", f"data.train={folder / 'rows.parquet'}"]
    settings += [f"rollout.min_new_tokens={tokens - prompt}", f"rollout.max_new_tokens={tokens - prompt}"]
    settings += ["rollout.samples=2", f"rollout.batch_tokens={2 * tokens}", "train.prompts_per_step=1", "train.steps=1"]
    (step,), peak = run_reelrl(folder / f"run-{tokens}", *settings)
    return step, peak


def main(folder: Path, family: str, tokens: list[int], vocabulary: int) -> None:
    build = f"tiny.build({family!r}, {str(folder / 'model')!r}, vocab_size={vocabulary}, max_position_embeddings=10**6)"
    run_python("-c", f"import sys; sys.path.append({str(TESTS)!r}); import tiny; {build}")
    _, least = train(folder, SHORTEST)
    print(f"| episode | peak | over {SHORTEST} tokens | sampling | update | log-prob gap | gradient norm |")
    print("|---" * 7 + "|")
    for length in tokens:
        step, peak = train(folder, length)
        print(
            f"| {step['prompt_length']:,.0f} + {step['response_length']:,.0f} | {peak:.2f} GB | {peak - least:.2f} GB "
            f"| {step['time/rollout_s']:.0f} s | {step['time/update_s']:.0f} s | {step['logprob_gap/text']:.0e} "
            f"| {step['grad_norm']:.2g} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", default="qwen3_5", choices=["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[10_800, 108_000])
    parser.add_argument("--vocabulary", type=int, default=VOCABULARY)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
