"""Peak memory of one `reelrl train` step on a long prompt and long replies, with Qwen3's 151,936-token vocabulary.

The model is tiny, so what is measured is what grows with length: logits and attention masks. One reply's logits
alone would take 10 GB in float32.
"""

import argparse
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from measure import run_python, run_reelrl

VOCABULARY = 151_936
TEMPLATE_TOKENS = 19  # that the chat template adds; the tiny tokenizer has one token for each byte
TESTS = Path(__file__).parents[1] / "tests/support"


def main(folder: Path, family: str, tokens: int, reply_tokens: int, samples: int, vocabulary: int) -> None:
    build = f"tiny.build({family!r}, {str(folder / 'model')!r}, vocab_size={vocabulary}, max_position_embeddings=10**6)"
    run_python("-c", f"import sys; sys.path.append({str(TESTS)!r}); import tiny; {build}")
    pq.write_table(pa.table({"prompt": ["x" * (tokens - TEMPLATE_TOKENS)]}), folder / "rows.parquet")
    (step,), peak = run_reelrl(
        folder / "run",
        f"model.path={folder / 'model'}",
        "model.device=cpu",
        f"data.train={folder / 'rows.parquet'}",
        f"rollout.samples={samples}",
        f"rollout.min_new_tokens={reply_tokens}",
        f"rollout.max_new_tokens={reply_tokens}",
        f"rollout.batch_tokens={2 * samples * (tokens + reply_tokens)}",
        "train.prompts_per_step=1",
        "train.steps=1",
    )
    print(
        f"{family}: a prompt of {step['prompt_length']:,.0f} tokens and {samples} replies of "
        f"{step['response_length']:,.0f}: peak {peak:.1f} GB; sampling {step['time/rollout_s']:.0f} s, "
        f"update {step['time/update_s']:.0f} s; largest log-prob gap {step['logprob_gap/text']:.0e}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", default="qwen3_vl", choices=["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--reply-tokens", type=int, default=16384)
    parser.add_argument("--vocabulary", type=int, default=VOCABULARY)
    parser.add_argument("--samples", type=int, default=2)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
