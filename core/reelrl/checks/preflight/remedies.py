"""Search for the smallest change of settings with which a run fits. None of them changes what the run computes."""

from collections.abc import Iterator
from typing import Any

from reelrl.checks.preflight.memory_needs import DryRunner, Limits, MemoryNeeds
from reelrl.checks.preflight.planned_run import PlannedRun
from reelrl.checks.preflight.sizes import ModelSizes
from reelrl.dry_run.step import ROLLOUT, SCORING, UPDATE
from reelrl.models.sequence_parallel import sequence_sizes

Changes = dict[str, Any]  # new values, by their dotted keys
MOST_CHANGES, MOST_REMEDIES = 5, 2


def find_remedies(
    run: PlannedRun, runner: DryRunner, limits: Limits, needs: MemoryNeeds
) -> list[tuple[Changes, MemoryNeeds]]:
    """Return a few changes that fit, each with what it needs. They all change equally many settings.

    Each setting is first tried at its strongest. If no single one is enough, the one that helps most is kept, and the
    search goes on from there.
    """
    kept: Changes = {}

    def attempt(changes: Changes) -> MemoryNeeds:
        return runner.needs(run.with_changes(changes).settings)

    for _ in range(MOST_CHANGES):
        remedies, partial = list[tuple[Changes, MemoryNeeds]](), list[tuple[Changes, MemoryNeeds]]()
        for key, values in _options(run.with_changes(kept), needs, limits):
            if not values or key in kept:
                continue
            strongest = attempt(changes := kept | {key: values[-1]})
            if limits.load(strongest) > 1:
                partial.append((changes, strongest))
                continue
            weaker = ((tried, attempt(tried)) for tried in (kept | {key: value} for value in values[:-1]))
            remedies.append(next((each for each in weaker if limits.load(each[1]) <= 1), (changes, strongest)))
            if len(remedies) == MOST_REMEDIES:
                break
        helpful = [each for each in partial if _total_load(each[1], limits) < _total_load(needs, limits)]
        if remedies or not helpful:
            return remedies
        kept, needs = min(helpful, key=lambda each: _total_load(each[1], limits))
    return []


def _total_load(needs: MemoryNeeds, limits: Limits) -> tuple[float, int]:
    """Rank a partial remedy. It counts too if it relieves one phase while another stays as full."""
    return limits.load(needs), sum(needs.report.peaks.values())


def _options(run: PlannedRun, needs: MemoryNeeds, limits: Limits) -> Iterator[tuple[str, list[Any]]]:
    """Yield the settings that may relieve what is fullest, cheapest first, with their values from weak to strong."""
    settings, model, window = run.settings, run.settings.model, run.prompt_tokens + run.reply_tokens
    sequences = sequence_sizes(run.bare_family, settings, run.launch.size)
    longer = [size for size in sequences if settings.parallel.sequence < size <= run.launch.local_size]
    if limits.gpu and needs.host > limits.host:
        offloads = ("offload_activations", "offload_optimizer", "offload_reference")
        yield "parallel.sequence", longer * model.offload_activations
        yield from ((f"model.{key}", [False]) for key in offloads if getattr(model, key))
        return
    if needs.phase == ROLLOUT:
        yield "rollout.batch_tokens", _halves(settings.rollout.batch_tokens, window)
        yield "rollout.batch_rows", _halves(settings.rollout.batch_rows, settings.rollout.samples)
    if needs.phase in (SCORING, UPDATE):
        yield (
            "model.activation_checkpointing",
            [True] * (not (model.activation_checkpointing or model.offload_activations)),
        )
        yield (
            "train.micro_batch_tokens",
            _halves(settings.train.micro_batch_tokens, window // settings.parallel.sequence),
        )
        yield "parallel.sequence", longer * run.on_gpu
        yield "model.offload_activations", [True] * (run.on_gpu and not model.offload_activations)
    if run.on_gpu and settings.objective.uses_reference and not model.lora.enabled:
        yield "model.offload_reference", [True] * (not model.offload_reference)
    replicas = ModelSizes(run).replicas
    if settings.compress.gradients.method == "none":  # with compression, the number of replicas changes the result
        yield "parallel.replicas", [fewer for fewer in range(replicas - 1, 0, -1) if replicas % fewer == 0]
    if run.on_gpu and settings.parallel.backend == "fsdp2":
        yield "model.offload_optimizer", [True] * (not model.offload_optimizer)


def _halves(budget: int, least: int) -> list[int]:
    """Return up to four ever smaller budgets, and stop once one is at most `least`."""
    return [budget >> times for times in (1, 2, 3, 4) if budget >> (times - 1) > least]
