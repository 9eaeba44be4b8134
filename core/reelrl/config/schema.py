"""Define every setting, with its default and its meaning. docs/settings.md is generated from this file."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

# Marks a setting that may change when a run resumes. All others define the experiment.
OPERATIONAL = "operational"


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error})") from error
    return pattern


def _is_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ValueError("not a text encoding; give one such as cp1252, gbk or shift_jis") from error
    return name


def _address(url: str, route: str, example: str) -> str:
    """Return the address with its scheme, and without the route that clients add themselves."""
    found = re.fullmatch(rf"(https?://)?([\w.-]+|\[[\w:]+\])(:\d{{1,5}})?(/[\w./-]*?)??({route})?/?", url.strip())
    if not found or int((found[3] or ":0")[1:]) > 65535:
        raise ValueError(f"not a server's address; give one such as {example}")
    return (found[1] or "http://") + found[2] + (found[3] or "") + (found[4] or "").rstrip("/")


def _is_address(url: str) -> str:
    return _address(url, "/v1", "http://node7:8000, and a key in server.api_key_env")


def _is_bucket(url: str) -> str:
    if not re.fullmatch(r"s3://[\w.-]+(/[^/]+)*/?", url):
        raise ValueError("not a bucket; give s3://bucket/prefix, and for R2 also mirror.endpoint")
    return url.rstrip("/")


def _is_endpoint(url: str) -> str:
    if not re.fullmatch(r"https?://[\w.-]+(:\d+)?/?", url):
        raise ValueError("not a service's address; give https://HOST, and put the bucket in mirror.url")
    return url.rstrip("/")


def _is_environment(url: str) -> str:
    return _address(re.sub(r"^ws(s?)://", r"http\1://", url), "/ws", "http://127.0.0.1:8000")


def _name_or_function(*names: str) -> AfterValidator:
    def check(value: str) -> str:
        if value not in names and ":" not in value:
            raise ValueError(f"not built in; give {', '.join(names)}, or your own function as file.py:name")
        return value

    return AfterValidator(check)


def _split_at_commas(value: object) -> object:
    return value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value or []


def _split_as_shell(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value or []


Pattern = Annotated[str, AfterValidator(_compiles)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Paths = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])]
Names = Annotated[list[str], BeforeValidator(_split_at_commas)]
Addresses = Annotated[list[Annotated[str, AfterValidator(_is_address)]], BeforeValidator(_split_at_commas)]
Route = Annotated[
    dict[str, float],
    BeforeValidator(lambda value: {value: 1.0} if isinstance(value, str) else value),
    Field(min_length=1),
]
Aggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
SkippableCheck = Literal["release", "versions", "kernels", "memory", "disk"]


class Section(BaseModel):
    """A Section is a group of settings. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


class LoraSettings(Section):
    """These settings turn on LoRA."""

    rank: NonNegativeInt = 0
    """The rank of the LoRA adapters. With 0, the full weights are trained."""
    alpha: PositiveFloat = 32
    """The adapters' output is scaled by alpha / rank."""
    targets: Pattern | None = None
    """A regular expression for the linear layers that get adapters. By default all but the output layer do."""


class ModelSettings(Section):
    """These settings say which model is loaded, how it runs, and which of its weights train."""

    path: Annotated[str | None, OPERATIONAL] = None
    """A local transformers folder, or a model's name on the Hugging Face Hub. It is required."""
    revision: Annotated[str | None, OPERATIONAL] = None
    """A branch, tag or commit on the Hub. If it is unset, the demo's model is checked against pinned hashes."""
    freeze_vision: bool = True
    """Freeze the vision tower and its projector."""
    trainable: Pattern | None = None
    """A regular expression. Only the weights whose names contain a match are trained."""
    lora: LoraSettings = LoraSettings()
    device: Annotated[Literal["auto", "cpu", "cuda"], OPERATIONAL] = "auto"
    """The device to run on. `auto` uses CUDA if it is available."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], OPERATIONAL] = "auto"
    """The compute precision. `auto` is bfloat16 on CUDA and float32 on CPU. The optimizer always uses float32."""
    attention: Annotated[str, OPERATIONAL] = "sdpa"
    """transformers' `attn_implementation`, for the tower and the plain path. `eager` also disables FlexAttention."""
    activation_checkpointing: Annotated[bool, OPERATIONAL] = False
    """Recompute each layer in the backward pass to save memory (verl's `enable_gradient_checkpointing`)."""
    offload_activations: Annotated[bool, OPERATIONAL] = False
    """Checkpoint each layer, and keep its input in host memory until the backward pass."""
    mlp_chunk: Annotated[NonNegativeInt, OPERATIONAL] = 8192
    """The most tokens that go through a block's MLP at a time. With 0, all do."""
    feature_cache_mb: Annotated[NonNegativeInt, OPERATIONAL] = 2000
    """The size of each rank's cache of a frozen vision tower's outputs, in host memory."""
    offload_reference: Annotated[bool, OPERATIONAL] = False
    """Offload the reference model to host memory between its uses."""
    offload_optimizer: Annotated[bool, OPERATIONAL] = False
    """Keep the float32 master weights and Adam's moments in host memory, and run the optimizer on the CPU."""


class ImageSettings(Section):
    """These settings bound the size of images."""

    min_pixels: PositiveInt = 56 * 56
    """For Qwen models, a smaller image is enlarged to this many pixels."""
    max_pixels: PositiveInt = 1024 * 1024
    """A larger image is downscaled to this many pixels."""
    limit_pixels: Annotated[PositiveInt, OPERATIONAL] = 250_000_000
    """An image with more pixels is refused before it is decoded."""


class VideoSettings(Section):
    """These settings say how videos are sampled and decoded."""

    min_pixels: PositiveInt = 56 * 56
    """For Qwen models, a smaller frame is enlarged to this many pixels."""
    max_pixels: PositiveInt = 512 * 512
    """A larger frame is downscaled to this many pixels."""
    fps: PositiveFloat = 2.0
    """The number of frames sampled for each second of video."""
    min_frames: PositiveInt = 4
    """The fewest frames to sample, if the video has that many."""
    max_frames: PositiveInt = 32
    """The most frames to sample."""
    limit_pixels: Annotated[PositiveInt, OPERATIONAL] = 8192 * 4320
    """A video whose frames have more pixels is refused before it is decoded. The default is 8K."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 60
    """The time limit for sampling one video, fallback decoders included. A full scan has this long for each frame."""
    memory_mb: Annotated[int, Field(ge=256, le=2**30), OPERATIONAL] = 4096
    """The memory limit of each process that decodes videos."""


class ColumnSettings(Section):
    """These settings name a data set's columns, where they have none of the usual names."""

    prompt: str | None = None
    """The column that holds the question, as text or as messages, if it has none of the usual names."""
    answer: str | None = None
    """The column that holds the ground truth. Use a dot for a field of a struct."""
    images: Paths = []
    """The column that holds the images, or a list of such columns."""
    videos: Paths = []
    """The column that holds the videos, or a list of such columns."""
    source: str | None = None
    """The column to use as `data_source`."""
    id: str | None = None
    """The column that holds the question's id."""
    system: str | None = None
    """The column that holds the system message."""
    ignore: Paths = []
    """Columns that are not read."""


class DataSettings(Section):
    """These settings say where the rows are, and how they are read."""

    train: Annotated[Paths, OPERATIONAL] = []
    """The training data: a file, manifest, folder, glob or Hub name, or a list. Of several splits, it takes `train`."""
    val: Annotated[Paths, OPERATIONAL] = []
    """The validation data, in the same forms."""
    revision: Annotated[str | None, OPERATIONAL] = None
    """The branch, tag or commit of a data set on the Hub."""
    media_root: Annotated[str | None, OPERATIONAL] = None
    """The folder that relative media paths start from. By default it is the manifest's or the file's."""
    allow_urls: Annotated[bool, OPERATIONAL] = False
    """Download the media that rows name by URL, and cache them in `~/.cache/reelrl`."""
    columns: ColumnSettings = ColumnSettings()
    encoding: Annotated[str, AfterValidator(_is_encoding)] = "utf-8"
    """The text encoding of JSON and CSV files that have no byte-order mark."""
    decimal_mark: Literal[".", ","] | None = None
    """The decimal mark of a CSV file's answers. With `,`, the answer `1.234,5` is read as 1234.5."""
    split_pairs: bool = True
    """Make each pair of turns in a LLaVA row a question of its own. `false` keeps the row as one dialogue."""
    format_prompt: Annotated[str | None, OPERATIONAL] = None
    """A Jinja template that rewrites the last user message, which it receives as `content`."""
    limit_chars: Annotated[PositiveInt, OPERATIONAL] = 1_000_000
    """A row whose messages and reply have more characters is refused before it is tokenized."""
    weights: dict[str, NonNegativeFloat] = {}
    """The relative sampling weight of each `data_source`. By default it is the source's number of rows."""
    shuffle_blocks: PositiveInt = 64
    """The size of the shuffle buffer, in blocks of up to 1,024 rows or about 16 MiB."""
    check_rows: Annotated[NonNegativeInt, OPERATIONAL] = 2000
    """How many rows of each split are checked before the model loads. Later rows are checked when they are drawn."""
    bad_media: Annotated[Literal["recover", "skip", "stop"], OPERATIONAL] = "recover"
    """What to do when a medium does not decode. `recover` tries fallback decoders, and then skips the row."""
    max_skip_rate: Annotated[Beta, OPERATIONAL] = 0.5
    """The run stops if it skips more than this share of a validation's rows, or a step's (counted as 32 or more)."""
    prefetch_mb: Annotated[NonNegativeInt, OPERATIONAL] = 4000
    """How much host memory each rank fills with the next step's encoded media while the current step trains."""
    image: ImageSettings = ImageSettings()
    video: VideoSettings = VideoSettings()


class JudgeSettings(Section):
    """These settings name the server behind the `judge` reward."""

    url: Annotated[str | None, OPERATIONAL] = None
    """The base URL of an OpenAI-compatible server, such as `http://127.0.0.1:8000/v1`."""
    model: str | None = None
    """The name of the judge model on that server."""
    api_key_env: Annotated[str, OPERATIONAL] = "JUDGE_API_KEY"
    """The environment variable that holds the API key, if the server needs one."""


class RewardSettings(Section):
    """These settings say how replies are scored."""

    function: str | None = None
    """Your reward, as `module:name` or `file.py:name`. It is called as verl's `compute_score`, for unrouted sources."""
    routes: dict[str, Route] = {}
    """Maps a `data_source`, or a glob, to a reward or to several rewards with their weights."""
    clamp: tuple[float, float] | None = None
    """The total reward is clamped to this `[low, high]`."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 30
    """The time limit for one call of `math`, `judge` or your function."""
    workers: Annotated[PositiveInt, OPERATIONAL] = 4
    """The number of processes that make those calls."""
    max_error_rate: Annotated[Fraction, OPERATIONAL] = 0.5
    """The run stops if more than this share of the rewards in a step or a validation fail."""
    judge: JudgeSettings = JudgeSettings()

    @model_validator(mode="after")
    def _clamp_is_ordered(self) -> Self:
        if self.clamp and self.clamp[0] >= self.clamp[1]:
            raise ValueError("reward.clamp must be [low, high], with low below high")
        return self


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
    """The most replies in an episode. Above 1, the model may call [tools](tools.md) in all turns but the last."""
    context: Annotated[PositiveInt | None, OPERATIONAL] = None
    """The most tokens in an episode, prompt included. By default it is the model's context length."""
    min_room: Annotated[PositiveInt, OPERATIONAL] = 64
    """A prompt or an observation must leave this many tokens for the reply, or `max_new_tokens` if that is less."""
    overlong: Annotated[Literal["shrink", "skip", "stop"], OPERATIONAL] = "shrink"
    """What to do with a prompt that does not fit. `shrink` uses fewer pixels and frames, and else skips the row."""
    batch_tokens: Annotated[PositiveInt, OPERATIONAL] = 65536
    """The size of the embedded engine's KV cache, in tokens. A prompt counts once for all its samples."""
    batch_rows: Annotated[PositiveInt, OPERATIONAL] = 256
    """The most replies that the embedded engine decodes at once (verl's `max_num_seqs`)."""
    cuda_graphs: Annotated[bool, OPERATIONAL] = True
    """Let the embedded engine replay its decoding steps as CUDA graphs (the opposite of verl's `enforce_eager`)."""
    speculate: Annotated[int, Field(ge=0, le=16), OPERATIONAL] = 0
    """The most [draft tokens](engines.md#speculation) that the embedded engine checks for a reply in each pass."""
    repeatable: Annotated[bool, OPERATIONAL] = True
    """Make the embedded engine's results repeatable. `false` does not [wait for slow tools](tools.md#slow-tools)."""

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
    gpus: Annotated[list[NonNegativeInt], BeforeValidator(_split_at_commas), OPERATIONAL] = []
    """The GPUs on each node that only serve, which come after those that train. With none, servers are colocated."""
    port: Annotated[int, Field(ge=0, lt=65500), OPERATIONAL] = 0
    """The port of each node's first server. With 0, free ports are chosen."""
    memory: Annotated[float, Field(gt=0, lt=1), OPERATIONAL] = 0.8
    """The share of a GPU's memory that a server uses (verl's `gpu_memory_utilization`)."""
    transport: Annotated[Literal["folder", "broadcast"], OPERATIONAL] = "folder"
    """How updated weights are sent to the servers."""
    weights_dir: Annotated[str | None, OPERATIONAL] = None
    """Where the `folder` transport writes, such as `/dev/shm` for local servers. By default it is in `run.dir`."""
    concurrency: Annotated[PositiveInt, OPERATIONAL] = 256
    """The most requests that one rank has in flight to one server."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 1200
    """The time limit for one request."""
    retries: Annotated[int, Field(ge=0, le=8), OPERATIONAL] = 2
    """How many times a failed request is retried."""
    restarts: Annotated[NonNegativeInt, OPERATIONAL] = 2
    """How many times one rollout batch is sampled again after a server is lost."""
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


class ToolSettings(Section):
    """These settings apply when `rollout.max_turns` is above 1."""

    use: Paths = ["zoom", "clip"]
    """The tools on offer: `zoom`, `clip`, and your own as `module:name` or `file.py:name`."""
    format: Literal["auto", "hermes", "xml", "grounding"] = "auto"
    """The format of tool calls. `auto` is `xml` for Qwen3.5's chat template, and otherwise `hermes`."""
    unit: Literal["fraction", "thousandths", "pixels", "view_pixels"] | None = None
    """A zoom box's unit. Required unless reelrl describes the tool: then `thousandths` (`fraction` for `grounding`)."""
    describe: bool = True
    """Add a description of the tools to each prompt that has none of its own."""
    observation: str | None = None
    """A template around a tool's `{result}`. `{turn}` counts from 0, and `{number}` counts returned images from 1."""
    min_pixels: PositiveInt | None = None
    """For Qwen models, a smaller crop is enlarged to this many pixels. By default it is `data.image.min_pixels`."""
    clip_frames: PositiveInt = 8
    """The number of frames that the `clip` tool returns."""
    max_calls: PositiveInt = 4
    """The most tool calls that are run after one turn."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 30
    """The time limit for one call of your own tool."""
    workers: Annotated[PositiveInt, OPERATIONAL] = 4
    """The number of processes that make those calls."""

    @model_validator(mode="after")
    def _can_be_used(self) -> Self:
        if self.observation is not None and self.observation.count("{result}") != 1:
            raise ValueError("tools.observation must hold {result} once; add it where the tool's result goes")
        if self.format == "grounding" and ("zoom" not in self.use or set(self.use) - {"zoom", "clip"}):
            raise ValueError("tools.format=grounding can call only zoom; set tools.use=zoom, or another format")
        return self


class EnvSettings(Section):
    """These settings connect a run to an OpenEnv environment."""

    url: Annotated[Annotated[str, AfterValidator(_is_environment)] | None, OPERATIONAL] = None
    """An [OpenEnv server](environments.md) to train against, in place of `data`, `reward` and `tools`."""
    workers: Annotated[PositiveInt, OPERATIONAL] = 16
    """The number of environment sessions that are open at once, over all ranks."""
    system: str | None = None
    """A system message, such as the rules of the game."""
    text: Names = []
    """The observation's fields that the model reads. By default this is `text`, or else all fields but the images."""
    images: Names = []
    """The observation's fields that hold images. By default this is `images`, if there is such a field."""
    action: str | None = None
    """The action's field that receives the reply. If it is unset and there are several, the reply must hold JSON."""
    reset: dict[str, JsonValue] = {}
    """Keyword arguments for each `reset`, besides its `seed`."""
    val_reset: dict[str, JsonValue] = {}
    """Further keyword arguments for each `reset` in validation."""
    val_episodes: NonNegativeInt = 32
    """The number of validation episodes. They use the seeds from 0 on, which training never does."""
    reward: Literal["sum", "last"] = "sum"
    """Whether an episode's reward is the sum of its steps' rewards, or the last step's."""
    invalid_reward: float = 0.0
    """The reward of a step whose action is not valid."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 60
    """The time limit for one `reset` or `step`."""
    wait_s: Annotated[PositiveFloat, OPERATIONAL] = 300
    """The time limit for the server to come back, or to accept another session."""
    replays: Annotated[NonNegativeInt, OPERATIONAL] = 2
    """How many times an episode is restarted after its connection is lost."""


class ObjectiveSettings(Section):
    """These settings choose the advantage estimator and the loss."""

    advantage: Annotated[str, _name_or_function("grpo", "dr_grpo", "rloo", "ppo")] = "grpo"
    """Use `grpo`, `dr_grpo`, `rloo`, `ppo` (GAE), or [your own](objectives.md#your-own-advantage-or-loss)."""
    loss: Annotated[str, _name_or_function("clipped", "gspo")] = "clipped"
    """The policy loss: `clipped` (PPO's), `gspo`, or [your own](objectives.md#your-own-advantage-or-loss)."""
    clip_low: Fraction = 0.2
    """The probability ratio is clipped below at 1 - clip_low (verl's `clip_ratio_low`)."""
    clip_high: NonNegativeFloat = 0.2
    """The probability ratio is clipped above at 1 + clip_high (verl's `clip_ratio_high`)."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """In the `clipped` loss, the cap on the ratio where the advantage is negative (verl's `clip_ratio_c`)."""
    aggregation: Aggregation = "token-mean"
    """How the tokens' losses are combined into one (verl's `loss_agg_mode`)."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the `low_var_kl` loss against the starting model. With 0, no reference model is loaded."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Turns on truncated importance sampling against the engine's log-probs, with this cap. 2 is usual in verl."""


class CriticSettings(Section):
    """These settings apply to the critic of `objective.advantage=ppo`."""

    lr: NonNegativeFloat = 1e-5
    """The critic's learning rate, which is constant."""
    weight_decay: NonNegativeFloat = 0.01
    """The critic's AdamW weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The critic's gradient is clipped to this norm."""
    warmup_steps: NonNegativeInt = 0
    """The number of first steps in which only the critic trains (verl's `critic_warmup`)."""
    clip: PositiveFloat = 0.5
    """The value loss clips a value to within this distance of its old value (verl's `cliprange_value`)."""
    gamma: Fraction = 1.0
    """GAE's discount for each token."""
    lam: Fraction = 1.0
    """GAE's λ. At 1 a token's return is the discounted reward, and at 0 it is the next token's value."""


class TrainSettings(Section):
    """These settings size the batches, and configure the optimizer and the checkpoints."""

    steps: Annotated[PositiveInt, OPERATIONAL] = 100
    """The number of training steps. Each step samples one batch of rollouts and trains on it."""
    data_epochs: Annotated[PositiveInt | None, OPERATIONAL] = None
    """Train for this many passes over `data.train` (verl's `total_epochs`), or for a given `train.steps` if fewer."""
    prompts_per_step: PositiveInt = 8
    """The number of prompts in a step (verl's `train_batch_size`)."""
    mini_batch_prompts: PositiveInt | None = None
    """The number of prompts in an optimizer step (verl's `ppo_mini_batch_size`). By default it is the whole step."""
    epochs_per_step: PositiveInt = 1
    """The number of passes over a step's mini-batches (verl's `ppo_epochs`)."""
    refill_rounds: NonNegativeInt = 0
    """How many times a step may sample new prompts to replace zero-variance groups, as DAPO's dynamic sampling does."""
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises linearly to its peak."""
    stop_step: Annotated[PositiveInt | None, OPERATIONAL] = None
    """Stop after this step, and leave the learning rate's schedule that of `train.steps`."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays between the warm-up and `train.steps`."""
    min_lr_ratio: Fraction = 0.0
    """The learning rate at the end of the decay, as a share of the peak."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for its two moments."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm (verl's `grad_clip`)."""
    seed: int = 0
    """The seed of the data order, the sampling and LoRA's initialization."""
    deterministic: Annotated[bool, OPERATIONAL] = False
    """Allow only deterministic kernels, so that a run [repeats on a GPU](gpu.md#repeatable-runs) too. It is slower."""
    shared_prefix: Annotated[bool, OPERATIONAL] = True
    """Compute a prompt, with its media, once for its whole group. `false` runs each sample whole: the plain path."""
    reuse_mb: Annotated[NonNegativeInt, OPERATIONAL] = 1000
    """This has no effect. It is accepted so that older settings still load."""
    micro_batch_tokens: Annotated[PositiveInt, OPERATIONAL] = 8192
    """A micro-batch's token budget on each rank. One large group [may exceed it](models.md#the-shared-prefix-path)."""
    logprob_chunk: Annotated[PositiveInt, OPERATIONAL] = 256
    """Logits are computed in tiles of this many times 65,536 numbers. Lower it to save memory."""
    save_freq: Annotated[NonNegativeInt, OPERATIONAL] = 10
    """The number of steps between checkpoints. The last step is saved too. 0 saves only when the run is stopped."""
    keep_checkpoints: Annotated[NonNegativeInt, OPERATIONAL] = 2
    """How many of the newest checkpoints are kept. 0 keeps all."""
    test_freq: Annotated[NonNegativeInt, OPERATIONAL] = 10
    """The number of steps between validations, which also run at the start and the end. 0 turns validation off."""

    @property
    def mini_batch(self) -> int:
        """Return the number of prompts in one optimizer step."""
        return min(self.mini_batch_prompts or self.prompts_per_step, self.prompts_per_step)

    @model_validator(mode="after")
    def _mini_batches_are_whole(self) -> Self:
        if self.prompts_per_step % self.mini_batch:
            raise ValueError("train.mini_batch_prompts must divide train.prompts_per_step; change one of them")
        return self


class ParallelSettings(Section):
    """These settings lay the model out over the ranks."""

    backend: Annotated[Literal["fsdp2", "zero1", "zero2", "zero3"], OPERATIONAL] = "fsdp2"
    """The sharding back end: PyTorch's FSDP2, or a stage of DeepSpeed's ZeRO."""
    replicas: Annotated[PositiveInt | None, OPERATIONAL] = None
    """The number of model replicas, each sharded over its ranks. By default, one per node (on CPU, one per rank)."""
    sequence: Annotated[PositiveInt, OPERATIONAL] = 1
    """The number of ranks that [split each micro-batch's tokens](long-context.md) (verl's Ulysses size)."""
    rendezvous: Annotated[str, OPERATIONAL] = "env://"
    """The `init_method` of torch.distributed: `env://` under torchrun, or `file:///path` of a new, shared file."""
    silence_s: Annotated[PositiveFloat, OPERATIONAL] = 120
    """A rank whose heartbeat stops for this long is treated as dead."""


class GradientSettings(Section):
    """These settings compress the gradients that replicas exchange."""

    method: Literal["none", "bf16", "powersgd"] = "none"
    """How gradients are compressed for the all-reduce between replicas. `none` sends them in float32."""
    rank: PositiveInt = 4
    """The rank of PowerSGD's approximation."""


class ActivationSettings(Section):
    """These settings simulate compressed activations between pipeline stages."""

    method: Literal["none", "powersgd", "mask"] = "none"
    """The [codec](compression.md#activations) between simulated pipeline stages. `powersgd` is a low-rank projector."""
    pp_size: Annotated[int, Field(ge=2)] = 8
    """The number of pipeline stages that the language model's blocks are split into."""
    rank: PositiveInt | None = None
    """The projector's rank. By default it is 5% of the hidden size."""
    drop: Beta = 0.95
    """The share of the channels that the mask drops."""
    rescale: bool = True
    """Divide the channels that the mask keeps by 1 - drop."""
    exact_k: bool = False
    """Make the mask keep exactly the same number of channels for each token."""
    mask_recompute: bool = True
    """Also apply the mask when old and reference log-probs are computed."""
    clean_cadence: NonNegativeInt = 0
    """Every this many steps, one step runs without the codec. With 0, none does."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed of the mask."""


class AnchorSettings(Section):
    """These settings schedule the anchor's uncompressed gradients."""

    enabled: bool = False
    """Turn on the [anchor](compression.md#the-anchor-and-the-merger), a moving average of uncompressed gradients."""
    cadence: PositiveInt = 20
    """The number of optimizer steps between the anchor's passes."""
    delay: NonNegativeInt = 20
    """The age, in optimizer steps, of the mini-batch that the anchor replays."""
    beta: Beta = 0.5
    """The decay of the anchor's moving average. With 0, only the newest gradient counts."""
    owns_q: bool = True
    """Refit the projector's basis Q on the anchor's passes, instead of on the training passes."""
    lookahead: Literal["none", "fixed_linear"] = "none"
    """Whether the anchor extrapolates its weights to the current step, from its two newest snapshots."""
    strength: NonNegativeFloat = 1.0
    """How far lookahead extrapolates. 1 is all the way to the current step."""


class MergerSettings(Section):
    """These settings say how the anchor's moving average corrects the gradient."""

    method: Literal["none", "signed_ema"] = "none"
    """How the anchor's moving average corrects the gradient."""
    alpha: Fraction = 0.25
    """The weight of the gradient's own sign. The anchor's sign gets 1 - alpha."""
    cadence: PositiveInt = 20
    """The number of optimizer steps between corrections."""


class CompressSettings(Section):
    """These settings turn on gradient and activation compression."""

    gradients: GradientSettings = GradientSettings()
    activations: ActivationSettings = ActivationSettings()
    anchor: AnchorSettings = AnchorSettings()
    merger: MergerSettings = MergerSettings()

    @model_validator(mode="after")
    def _has_its_anchor(self) -> Self:
        if not self.anchor.enabled and (self.merger.method != "none" or self.anchor.lookahead != "none"):
            raise ValueError("the merger and lookahead need the anchor; set compress.anchor.enabled=true")
        return self


class SftSettings(Section):
    """These settings apply to `reelrl sft`."""

    reply: str = "{answer}"
    """The target of `reelrl sft` for a row that does not end in an assistant turn. `{answer}` is its ground truth."""


class EvalSettings(Section):
    """These settings say how validation and `reelrl eval` sample."""

    samples: PositiveInt = 1
    """The number of samples for each validation question: the k of mean@k."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature in validation. 0 is greedy decoding."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """This replaces `rollout.top_p` in validation."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in a validation reply. By default it is `rollout.max_new_tokens`."""
    checkpoint: Annotated[str | None, OPERATIONAL] = None
    """What `reelrl eval` scores: a checkpoint folder, or `start` for the untrained model. By default, the newest."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("eval.samples above 1 would repeat one answer; set eval.temperature above 0")
        return self


class RunSettings(Section):
    """These settings name the run, and say where its results go."""

    project: Annotated[str, OPERATIONAL] = "reelrl"
    """The project's name, which is part of the default `run.dir` (verl's `project_name`)."""
    experiment: Annotated[str, OPERATIONAL] = "default"
    """The experiment's name, which is part of the default `run.dir` (verl's `experiment_name`)."""
    dir: Annotated[str | None, OPERATIONAL] = None
    """The run's folder. By default it is `runs/<project>/<experiment>`."""
    branch_from: str | None = None
    """A checkpoint folder of another run. This run continues from it, under its own settings."""
    trackers: Annotated[list[Literal["wandb", "tensorboard"]], BeforeValidator(_split_at_commas), OPERATIONAL] = []
    """The [trackers](trackers-and-mirror.md) that also receive the metrics: `wandb`, `tensorboard`, or both."""
    skip_checks: Annotated[list[SkippableCheck], BeforeValidator(_split_at_commas), OPERATIONAL] = []
    """The [preflight checks](preflight.md) to skip: any of `release`, `versions`, `kernels`, `memory` and `disk`."""

    @property
    def folder(self) -> Path:
        """Return the run's folder."""
        return Path(self.dir).expanduser() if self.dir else Path("runs", self.project, self.experiment)


class MirrorSettings(Section):
    """These settings copy the run's folder to an S3 bucket."""

    url: Annotated[Annotated[str, AfterValidator(_is_bucket)] | None, OPERATIONAL] = None
    """The run is [mirrored](trackers-and-mirror.md#the-mirror) to `project/experiment` in this `s3://bucket/prefix`."""
    endpoint: Annotated[Annotated[str, AfterValidator(_is_endpoint)] | None, OPERATIONAL] = None
    """The endpoint of an S3 service other than Amazon's, such as `https://ACCOUNT.r2.cloudflarestorage.com`."""
    wait_s: Annotated[PositiveFloat, OPERATIONAL] = 3600
    """How long a finished run waits for its last upload."""


class Settings(Section):
    """Settings holds all sections of a run's configuration."""

    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    reward: RewardSettings = RewardSettings()
    rollout: RolloutSettings = RolloutSettings()
    server: ServerSettings = ServerSettings()
    tools: ToolSettings = ToolSettings()
    env: EnvSettings = EnvSettings()
    objective: ObjectiveSettings = ObjectiveSettings()
    critic: CriticSettings = CriticSettings()
    train: TrainSettings = TrainSettings()
    parallel: ParallelSettings = ParallelSettings()
    compress: CompressSettings = CompressSettings()
    sft: SftSettings = SftSettings()
    eval: EvalSettings = EvalSettings()
    run: RunSettings = RunSettings()
    mirror: MirrorSettings = MirrorSettings()

    @model_validator(mode="after")
    def _parts_go_together(self) -> Self:
        if self.objective.advantage == "ppo" and self.compress.anchor.enabled:
            raise ValueError(
                "the anchor replays one advantage for each episode, and PPO has none; turn one of them off"
            )
        if self.env.url and self.train.data_epochs:
            raise ValueError("an environment has no last row, so train.data_epochs can't be used; set train.steps")
        return self

    @model_validator(mode="after")
    def _backend_can_do_it(self) -> Self:
        beyond_zero = {
            f"compress.gradients.method={self.compress.gradients.method}": self.compress.gradients.method != "none",
            "compress.anchor.enabled": self.compress.anchor.enabled,
            "parallel.replicas above 1": (self.parallel.replicas or 1) > 1,
            "model.offload_optimizer": self.model.offload_optimizer,
        }
        for setting, is_set in beyond_zero.items():
            if is_set and self.parallel.backend != "fsdp2":
                raise ValueError(
                    f"{setting} can't work with parallel.backend={self.parallel.backend}, where DeepSpeed holds and "
                    "reduces the gradients of all ranks itself; set parallel.backend=fsdp2"
                )
        return self
