"""Check that a run on GPUs has the kernels that its model needs to be fast."""

import torch

from reelrl.checks.preflight.planned_run import PlannedRun, PreflightWarning
from reelrl.models.kernels import choose_kernels, fla_problem, suits_fla, suits_flex, triton_problem

WITHOUT_FLEX = (
    "without FlexAttention, replies attend in masked blocks of 1,024 tokens, each with a copy of all its keys"
)
WITHOUT_FLA = (
    "without fla-core's kernels, the gated delta nets run in float32, "
    "as a Python loop that takes about 1,600 steps in each layer for 100,000 tokens"
)
ON_THE_PLAIN_PATH = ", and with train.shared_prefix=false their backward pass takes the square of the length"


def kernels(run: PlannedRun) -> str:
    """Name the kernels that the run gets, or warn of those that it lacks, with their cost and the remedy."""
    settings, config = run.settings, run.bare_family.config
    if not run.on_gpu:
        return "plain PyTorch, on the CPU"
    if run.target.gpu_memory and not torch.cuda.is_available():
        return "not checked, since the GPUs are not here; run preflight on one of their nodes"
    dtype, costs = run.dtype, []
    uses_tree = settings.train.shared_prefix and run.bare_family.shares_prefix
    if (problem := triton_problem()) and uses_tree and suits_flex(config, dtype, settings):
        costs.append(WITHOUT_FLEX)
    if suits_fla(config, dtype) and (problem := problem or fla_problem()):
        costs.append(WITHOUT_FLA + ("" if uses_tree else ON_THE_PLAIN_PATH))
    if costs:
        raise PreflightWarning(f"training will be slow: {'; '.join(costs)}. {problem}")
    if not uses_tree:
        return "transformers' own, on the plain path"
    return ", ".join(choose_kernels(torch.device("cuda"), dtype, config, settings).names) or "plain PyTorch"
