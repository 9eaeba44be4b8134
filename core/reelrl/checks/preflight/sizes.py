"""Whether the run fits in memory, and its checkpoints on the disk."""

import math
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from reelrl.checks.preflight.subject import Doubt, Subject
from reelrl.engines.servers.weight_sync import weights_folder
from reelrl.errors import ReelError
from reelrl.models.loading import choose_device, choose_dtype
from reelrl.runs.checkpoint import list_checkpoints

FLOAT32 = 4
STATE_BYTES = 3 * FLOAT32  # a trained weight's master, and Adam's two moments
GROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


class _Sizes:
    def __init__(self, subject: Subject) -> None:
        settings, model = subject.settings, subject.skeleton
        self.on_gpu = choose_device(settings.model).type == "cuda"
        self.width = getattr(torch, choose_dtype(settings.model)).itemsize
        self.weights = model.num_parameters() * self.width
        self.learners = 1 + (settings.objective.advantage == "ppo")  # a critic is as large as the policy
        self.trained = self.learners * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self.replicas = subject.launch.replicas(settings.parallel, self.on_gpu)
        self.shards = subject.launch.size // self.replicas
        self.feedback = self.trained * FLOAT32 * (settings.compress.gradients.method == "powersgd")


def memory(subject: Subject) -> str:
    """What is held throughout is exact. The rest is an estimate."""
    settings, sizes = subject.settings, _Sizes(subject)
    is_own_master = sizes.width == FLOAT32 and sizes.shards == 1
    state = (
        sizes.trained
        * (STATE_BYTES - FLOAT32 * is_own_master)
        * (not (settings.model.offload_optimizer and sizes.on_gpu))
    )
    offloaded = settings.model.offload_reference and sizes.on_gpu
    copies = sizes.learners + bool(settings.objective.kl_coef and not settings.model.lora.rank and not offloaded)
    held = sizes.weights * copies + (state + sizes.feedback) / sizes.shards
    update = sizes.trained / sizes.learners * FLOAT32 / sizes.shards + _activations(subject, sizes.width)
    peak, there = held + max(update, _sampling_cache(subject, sizes.width)), available(subject, sizes.on_gpu)
    if held > there:
        raise ReelError(
            f"a rank's weights and optimizer take {_size(held)}, and it has {_size(there)}; shard over more ranks, "
            "or set model.lora.rank or model.offload_optimizer"
        )
    if peak > there:
        raise Doubt(
            f"a rank may need about {_size(peak)}, and has {_size(there)}; set model.activation_checkpointing=true, "
            "lower train.micro_batch_tokens and rollout.batch_tokens, or measure it with `reelrl preflight --smoke`"
        )
    return f"about {_size(peak)} of a rank's {_size(there)}, of which {_size(held)} are weights and optimizer"


def _reply_tokens(subject: Subject) -> int:
    return subject.settings.rollout.max_new_tokens * subject.settings.rollout.max_turns


def _activations(subject: Subject, width: int) -> float:
    settings, config = subject.settings, subject.family.config.get_text_config()
    reply = _reply_tokens(subject)
    prompt, budget = subject.longest_prompt, settings.train.micro_batch_tokens
    one_tree = prompt + max(reply, min(max(budget, prompt), settings.rollout.samples * reply))
    prompts = math.ceil(settings.train.mini_batch / subject.launch.size)
    tokens = max(one_tree, min(budget, prompts * one_tree))
    kept = tokens * _token_bytes(config, width, settings.model.activation_checkpointing)
    return kept + 4 * min(tokens, settings.train.logprob_chunk) * config.vocab_size * FLOAT32


def _token_bytes(config: Any, width: int, checkpointing: bool) -> int:
    """Estimate what the language model keeps of a token for the backward pass, in numbers of `width` bytes."""
    hidden, layers = config.hidden_size, config.num_hidden_layers
    block = 10 * hidden + 4 * (getattr(config, "intermediate_size", None) or 4 * hidden)
    return width * (layers * hidden + block if checkpointing else layers * block)


def _sampling_cache(subject: Subject, width: int) -> float:
    rollout, config = subject.settings.rollout, subject.family.config.get_text_config()
    if rollout.engine != "embedded":
        return 0
    rows = rollout.samples * math.ceil(subject.settings.train.prompts_per_step / subject.launch.size)
    tokens = min(rollout.batch_tokens, rows * (subject.longest_prompt + _reply_tokens(subject)))
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return (
        tokens
        * config.num_hidden_layers
        * 2
        * (getattr(config, "num_key_value_heads", None) or heads)
        * head_size
        * width
    )


def available(subject: Subject, on_gpu: bool) -> float:
    if on_gpu:
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # there is none, or it says `max`
        total = min(total, int(GROUP_LIMIT.read_text()))
    return total / subject.launch.local_size


def disk(subject: Subject) -> str:
    settings, sizes, train = subject.settings, _Sizes(subject), subject.settings.train
    each = sizes.trained * STATE_BYTES + sizes.feedback * sizes.replicas
    saves = math.ceil(train.steps / (train.save_freq or train.steps))
    present = list_checkpoints(settings.run.folder / "checkpoints")
    # The oldest goes only when the newest is whole.
    more = max(1, min(saves, train.keep_checkpoints + 1 if train.keep_checkpoints else saves) - len(present))
    needs: dict[str, tuple[Path, float]] = {"run.dir": (settings.run.folder, each * more)}
    if settings.rollout.engine != "embedded" and settings.server.transport == "folder":
        needs["server.weights_dir"] = weights_folder(settings), sizes.weights
    by_disk: dict[int, float] = {}
    for key, (folder, needed) in needs.items():
        existing = _probe(key, folder)
        device = existing.stat().st_dev
        needed = by_disk[device] = by_disk.get(device, 0) + needed
        if needed > (free := shutil.disk_usage(existing).free):
            raise ReelError(
                f"{folder} needs {_size(needed)}, and has {_size(free)} free; make room, change {key}, "
                "or lower train.keep_checkpoints"
            )
    return f"{_size(each)} for each checkpoint, and room for {more} more"


def _probe(key: str, folder: Path) -> Path:
    """The folder, or the nearest above it that exists, once a file has been written there."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as probe:
            probe.write(b"reelrl")
    except OSError as error:
        raise ReelError(f"{folder} can't be written ({error.strerror}); change {key}") from error
    return existing


def _size(size: float) -> str:
    return decimal(round(size))
