"""Checks on the settings, the model's files and the rows."""

from statistics import median

from reelrl.algo.plugins import load_plugins
from reelrl.checks.preflight.subject import Doubt, Subject
from reelrl.checks.startup import check_settings, with_steps
from reelrl.errors import InputError, count
from reelrl.models.source import weight_files
from reelrl.release.tensors import tensor_names
from reelrl.types import Skip


def settings(subject: Subject) -> str:
    if not subject.inputs:
        check_settings(subject.settings, "train")
        load_plugins(subject.settings.objective)
    train = subject.settings.train
    length = f"{count(train.data_epochs, 'epoch')} in steps" if train.data_epochs else count(train.steps, "step")
    return f"{length} of {train.prompts_per_step} prompts × {subject.settings.rollout.samples} samples"


def model(subject: Subject) -> str:
    for path in (subject.model.folder / name for name in weight_files(subject.model.folder)):
        try:
            tensor_names(path)
        except InputError as error:
            raise InputError(f"model.path: {path}: {error}; copy it again") from error
    trained = sum(weight.numel() for weight in subject.skeleton.parameters() if weight.requires_grad)
    return f"{subject.family.config.model_type}, {subject.skeleton.num_parameters():,} weights, {trained:,} trainable"


def data(subject: Subject) -> str:
    data = subject.data
    if data.environment:
        return data.environment.describe()
    if subject.settings.train.data_epochs:
        subject.settings = with_steps(subject.settings, data)
    return "; ".join(
        f"{split}: {data.checked[split]:,} of {count(len(rows), 'row')} read" for split, rows in data.sets.items()
    )


def media(subject: Subject) -> str:
    tried = [found for found in subject.media if found]
    if skips := [found for found in tried if isinstance(found, Skip)]:
        raise Doubt(f"{len(skips)} of {count(len(tried), 'row')} tried would be skipped. First {skips[0].reason}")
    media = [medium for found in tried if not isinstance(found, Skip) for medium in found]
    kinds = " and ".join(count(sum(medium.kind == kind for medium in media), kind) for kind in ("image", "video"))
    recovered = sum(bool(medium.recovered) for medium in media)
    return f"{kinds} decoded" + (f", {recovered} only by a fallback" if recovered else "")


def prompts(subject: Subject) -> str:
    fitted = [prompt for prompt in subject.prompts if not isinstance(prompt, Skip)]
    subject.longest_prompt = max(lengths := [prompt.span.end for prompt in fitted] or [0])
    if skips := [prompt for prompt in subject.prompts if isinstance(prompt, Skip)]:
        raise Doubt(
            f"{len(skips)} of {count(len(subject.prompts), 'prompt')} tried would be skipped. First {skips[0].reason}"
        )
    if not fitted:
        raise Doubt("no prompt could be tried; mend the media first")
    shrunk = sum(any(event.action == "shrunk" for event in prompt.events) for prompt in fitted)
    context = subject.encoder.guard.limit.context
    return (
        f"{len(fitted)} tried: median {median(lengths):,.0f} tokens, longest {max(lengths):,}"
        + (f", in a context of {context:,}" if context else "")
        + (f"; {shrunk} had to be shrunk" if shrunk else "")
    )
