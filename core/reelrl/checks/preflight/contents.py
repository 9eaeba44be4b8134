"""Check the settings, the model's files and the first rows of the data."""

from statistics import median

from reelrl.algo.plugins import load_plugins
from reelrl.checks.preflight.planned_run import PlannedRun, PreflightWarning
from reelrl.checks.startup import check_settings, with_steps
from reelrl.envs.harbor.defaults import with_agent_defaults
from reelrl.errors import InputError, count
from reelrl.models.source import weight_files
from reelrl.release.tensors import tensor_names
from reelrl.types import Skip


def settings(run: PlannedRun) -> str:
    """Check that the settings go together, and that their plug-ins load."""
    if not run.inputs:
        check_settings(run.settings, "train")
        load_plugins(run.settings.objective)
    train = run.settings.train
    length = f"{count(train.data_epochs, 'epoch')} in steps" if train.data_epochs else count(train.steps, "step")
    return f"{length} of {train.prompts_per_step} prompts × {run.settings.rollout.samples} samples"


def model(run: PlannedRun) -> str:
    """Check that the weight files are whole, and that the model can be built with something to train."""
    for path in (run.model.folder / name for name in weight_files(run.model.folder)):
        try:
            tensor_names(path)
        except InputError as error:
            raise InputError(f"model.path: {path}: {error}; copy it again") from error
    trained = sum(weight.numel() for weight in run.meta_model.parameters() if weight.requires_grad)
    return f"{run.family.config.model_type}, {run.meta_model.num_parameters():,} weights, {trained:,} trainable"


def data(run: PlannedRun) -> str:
    """Check the first rows of each split, or connect to the environment."""
    data = run.data
    if data.environment:
        return data.environment.describe()
    if data.harbor:
        run.settings = with_agent_defaults(run.settings)
    if run.settings.train.data_epochs:
        run.settings = with_steps(run.settings, data)
    return "; ".join(
        f"{split}: {data.checked[split]:,} of {count(len(rows), 'row')} read" for split, rows in data.sets.items()
    )


def media(run: PlannedRun) -> str:
    """Check that the media of a few rows decode."""
    tried = [found for found in run.media if found]
    if skips := [found for found in tried if isinstance(found, Skip)]:
        raise PreflightWarning(
            f"{len(skips)} of {count(len(tried), 'row')} tried would be skipped. First {skips[0].reason}"
        )
    media = [medium for found in tried if not isinstance(found, Skip) for medium in found]
    kinds = " and ".join(count(sum(medium.kind == kind for medium in media), kind) for kind in ("image", "video"))
    recovered = sum(bool(medium.recovered) for medium in media)
    return f"{kinds} decoded" + (f", {recovered} only by a fallback" if recovered else "")


def prompts(run: PlannedRun) -> str:
    """Check that a few prompts fit the context, and record the longest for the memory estimate."""
    fitted = [prompt for prompt in run.prompts if not isinstance(prompt, Skip)]
    run.longest_prompt = max(lengths := [prompt.span.end for prompt in fitted] or [0])
    if skips := [prompt for prompt in run.prompts if isinstance(prompt, Skip)]:
        raise PreflightWarning(
            f"{len(skips)} of {count(len(run.prompts), 'prompt')} tried would be skipped. First {skips[0].reason}"
        )
    if not fitted:
        raise PreflightWarning("no prompt could be tried; fix the media first")
    shrunk = sum(any(event.action == "shrunk" for event in prompt.events) for prompt in fitted)
    context, own = run.encoder.guard.limit.context, run.family.context
    return (
        f"{len(fitted)} tried: median {median(lengths):,.0f} tokens, longest {max(lengths):,}"
        + (f", in a context of {context:,}" if context else "")
        + (f", which is over the model's own {own:,}" if context and own and context > own else "")
        + (f"; {shrunk} had to be shrunk" if shrunk else "")
    )
