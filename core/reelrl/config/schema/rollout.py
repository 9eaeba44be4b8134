"""Define the `rollout` and `server` settings."""

import shlex
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from reelrl.config.schema.base import OPERATIONAL, Section, server_address, split_at_commas


def _is_address(url: str) -> str:
    return server_address(url, "/v1", "http://node7:8000, and a key in server.api_key_env")


def _split_as_shell(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value or []


Addresses = Annotated[list[Annotated[str, AfterValidator(_is_address)]], BeforeValidator(split_at_commas)]
Overlong = Literal["shrink", "skip", "stop", "truncate_left", "truncate_right", "truncate_middle"]


class RolloutSettings(Section):
    """These settings say how training samples its episodes."""

    engine: Annotated[Literal["embedded", "vllm", "sglang"], OPERATIONAL] = "embedded"
    """The rollout engine. `embedded` samples in the training process, and the others are [servers](engines.md)."""
    url: Annotated[Addresses, OPERATIONAL] = []
    """The addresses of running servers. If there are none, the trainer starts its own."""
    tensor_parallel: Annotated[PositiveInt, OPERATIONAL] = 1
    """The number of GPUs for each server that the trainer starts (verl's `tensor_model_parallel_size`)."""
    samples: PositiveInt = 8
    """The number of samples for each prompt, which form a group (verl's `rollout.n`)."""
    lag: NonNegativeInt = 0
    """The number of steps by which sampling [runs ahead](engines.md#sampling-ahead) of the update."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. The trainer's log-probs use it too."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the likeliest tokens whose probabilities add up to this."""
    top_k: NonNegativeInt = 0
    """Sample only from this many of the likeliest tokens. With 0, there is no limit."""
    min_new_tokens: NonNegativeInt = 0
    """A reply can't end before it has this many tokens."""
    max_new_tokens: PositiveInt = 512
    """The most tokens in the reply of one turn (verl's `max_response_length`)."""
    max_turns: PositiveInt = 1
    """The most replies in an episode. Above 1, all but the last may call [tools](environments.md#tools)."""
    context: Annotated[PositiveInt | None, OPERATIONAL] = None
    """The most tokens in an episode, prompt included. By default it is the model's context length."""
    min_room: Annotated[PositiveInt, OPERATIONAL] = 64
    """A prompt or an observation must leave this many tokens for the reply, or `max_new_tokens` if that is less."""
    overlong: Annotated[Overlong, OPERATIONAL] = "shrink"
    """What to do with a prompt that [does not fit](data.md#long-prompts). Only a text prompt is ever truncated."""
    batch_tokens: Annotated[PositiveInt, OPERATIONAL] = 65536
    """The size of the embedded engine's KV cache, in tokens. A prompt counts once for all its samples."""
    batch_rows: Annotated[PositiveInt, OPERATIONAL] = 256
    """The most replies that the embedded engine decodes at once (verl's `max_num_seqs`)."""
    cuda_graphs: Annotated[bool, OPERATIONAL] = True
    """Let the embedded engine replay its decoding steps as CUDA graphs (the opposite of verl's `enforce_eager`)."""
    speculate: Annotated[int, Field(ge=0, le=16), OPERATIONAL] = 0
    """The most [draft tokens](engines.md#speculation) that the embedded engine checks for a reply in each pass."""
    repeatable: Annotated[bool, OPERATIONAL] = True
    """Make the embedded engine repeatable. `false` does not [wait for slow tools](environments.md#slow-tools)."""

    @property
    def max_sampled_tokens(self) -> int:
        """Return the most tokens that an episode can sample, over all of its turns."""
        return self.max_new_tokens * self.max_turns

    @model_validator(mode="after")
    def _lengths_are_ordered(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("rollout.min_new_tokens is above rollout.max_new_tokens; lower it")
        if self.url and self.engine == "embedded":
            raise ValueError("rollout.url is set, and the embedded engine has no use for it; set rollout.engine too")
        if len(set(self.url)) < len(self.url):
            raise ValueError("rollout.url names a server twice; name each once")
        return self


class ServerSettings(Section):
    """These settings apply to vLLM and SGLang servers."""

    python: Annotated[str | None, OPERATIONAL] = None
    """The Python environment or interpreter in which the engine is installed. By default it is the trainer's."""
    name: Annotated[str, OPERATIONAL] = "policy"
    """The name under which the model is served."""
    args: Annotated[list[str], BeforeValidator(_split_as_shell), OPERATIONAL] = []
    """Extra arguments for the engine's command line."""
    gpus: Annotated[list[NonNegativeInt], BeforeValidator(split_at_commas), OPERATIONAL] = []
    """The GPUs on each node that only serve, which come after those that train. With none, servers are colocated."""
    port: Annotated[int, Field(ge=0, lt=65500), OPERATIONAL] = 0
    """The port of each node's first server. With 0, free ports are chosen."""
    memory: Annotated[float, Field(gt=0, lt=1), OPERATIONAL] = 0.8
    """The share of a GPU's memory that a server uses (verl's `gpu_memory_utilization`)."""
    transport: Annotated[Literal["folder", "broadcast", "delta"], OPERATIONAL] = "folder"
    """How updated weights are [sent to the servers](engines.md#weight-sync)."""
    receiver: Annotated[Addresses, OPERATIONAL] = []
    """For deltas with no shared disk, the address of one receiver for all servers, or of one for each `rollout.url`."""
    weights_dir: Annotated[str | None, OPERATIONAL] = None
    """Where `folder` and `delta` write, such as `/dev/shm` for local servers. By default it is in `run.dir`."""
    concurrency: Annotated[PositiveInt, OPERATIONAL] = 256
    """The most requests that one rank has in flight to one server."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 1200
    """The time limit for one request."""
    retries: Annotated[int, Field(ge=0, le=8), OPERATIONAL] = 2
    """How many times a failed request is retried."""
    restarts: Annotated[NonNegativeInt, OPERATIONAL] = 2
    """How many times one request is sent again after its server is lost."""
    wait_s: Annotated[PositiveFloat, OPERATIONAL] = 900
    """The time limit for a server to start, or to come back."""
    api_key_env: Annotated[str, OPERATIONAL] = "ROLLOUT_API_KEY"
    """The environment variable that holds the servers' API key, if they need one."""
    max_gap: Annotated[PositiveFloat | None, OPERATIONAL] = None
    """The run stops if server and trainer log-probs [differ](engines.md#agreement) by more than this on average."""

    @model_validator(mode="after")
    def _gpus_differ(self) -> Self:
        if len(set(self.gpus)) < len(self.gpus):
            raise ValueError("server.gpus names a GPU twice; name each once")
        return self

    @model_validator(mode="after")
    def _receiver_takes_deltas(self) -> Self:
        if self.receiver and self.transport != "delta":
            raise ValueError("server.receiver is set, and only deltas go through it; set server.transport=delta too")
        return self
