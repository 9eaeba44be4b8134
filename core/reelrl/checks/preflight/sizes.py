"""Count a model's weights, and the ranks that they are spread over, for the memory and disk checks."""

from rich.filesize import decimal
from transformers.modeling_layers import GradientCheckpointingLayer

from reelrl.checks.preflight.planned_run import PlannedRun

FLOAT32 = 4  # bytes


class ModelSizes:
    """ModelSizes counts the parameters of one model. `outer` ones are those outside the language model's blocks."""

    def __init__(self, run: PlannedRun) -> None:
        settings, model = run.settings, run.meta_model
        blocks = [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
        outer = set(model.parameters()) - {weight for block in blocks for weight in block.parameters()}
        self.total, self.outer = model.num_parameters(), sum(weight.numel() for weight in outer)
        self.trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self.outer_trained = sum(weight.numel() for weight in outer if weight.requires_grad)
        self.block = (self.total - self.outer) // max(1, len(blocks))
        self.models = 1 + (settings.objective.advantage == "ppo")  # a critic is as large as the policy

        self.itemsize: int = run.dtype.itemsize
        self.model_bytes = self.total * self.itemsize
        keeps_error = settings.compress.gradients.method == "powersgd" and settings.compress.gradients.error_decay > 0
        self.error_feedback = self.trained * FLOAT32 * keeps_error  # bytes

        self.on_gpu = run.on_gpu
        self.replicas = run.launch.replicas(settings.parallel, self.on_gpu)
        self.shards = run.launch.size // self.replicas


def size_text(size: float) -> str:
    """Format a number of bytes, such as `1.5 GB`."""
    return decimal(round(size))
