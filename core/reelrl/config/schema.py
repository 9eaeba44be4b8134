"""Every setting, with its default and its meaning. docs/settings.md is generated from this file."""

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
    """With its scheme, and without the route that clients add themselves."""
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
SkippableCheck = Literal["release", "versions", "memory", "disk"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


class LoraSettings(Section):
    rank: NonNegativeInt = 0
    """Rank of the adapters; 0 trains the weights themselves."""
    alpha: PositiveFloat = 32
    """Adapters are scaled by alpha / rank."""
    targets: Pattern | None = None
    """Regular expression on the names of the linear layers to adapt; all but the output layer if unset."""


class ModelSettings(Section):
    path: Annotated[str | None, OPERATIONAL] = None
    """A transformers folder or a Hub name. Required."""
    revision: Annotated[str | None, OPERATIONAL] = None
    """Branch, tag or commit on the Hub. If unset, the demo's model is held to its pinned digests."""
    freeze_vision: bool = True
    """Leave the vision tower and its projector untrained."""
    trainable: Pattern | None = None
    """Regular expression: only weights whose names contain a match are trained."""
    lora: LoraSettings = LoraSettings()
    device: Annotated[Literal["auto", "cpu", "cuda"], OPERATIONAL] = "auto"
    """`auto` takes CUDA if there is one."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], OPERATIONAL] = "auto"
    """Precision of the passes; `auto` is bfloat16 on CUDA, float32 on CPU. The optimizer always works in float32."""
    attention: Annotated[str, OPERATIONAL] = "sdpa"
    """Kernel of the tower and the plain path, by its transformers name. `eager` also turns FlexAttention off."""
    activation_checkpointing: Annotated[bool, OPERATIONAL] = False
    """Recompute each layer in the backward pass, to save memory."""
    feature_cache_mb: Annotated[NonNegativeInt, OPERATIONAL] = 2000
    """Host memory in which each rank keeps a frozen tower's outputs, for media that it meets again."""
    offload_reference: Annotated[bool, OPERATIONAL] = False
    """Keep the reference model in host memory between uses."""
    offload_optimizer: Annotated[bool, OPERATIONAL] = False
    """Keep the float32 weights and Adam's moments in host memory, and step there."""


class ImageSettings(Section):
    min_pixels: PositiveInt = 56 * 56
    """Qwen models enlarge a smaller image to this."""
    max_pixels: PositiveInt = 1024 * 1024
    """A larger image is shrunk to this for the model."""
    limit_pixels: Annotated[PositiveInt, OPERATIONAL] = 250_000_000
    """A larger image is refused before it is decoded."""


class VideoSettings(Section):
    min_pixels: PositiveInt = 56 * 56
    """Qwen models enlarge a smaller frame to this."""
    max_pixels: PositiveInt = 512 * 512
    """A larger frame is shrunk to this."""
    fps: PositiveFloat = 2.0
    """Frames sampled for each second of video."""
    min_frames: PositiveInt = 4
    """Fewest frames to sample, if the clip has that many."""
    max_frames: PositiveInt = 32
    """Most frames to sample."""
    limit_pixels: Annotated[PositiveInt, OPERATIONAL] = 8192 * 4320
    """A video with larger frames (8K) is refused before it is decoded."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 60
    """Time allowed to sample one video, all fallbacks included. A probe may take this long for each frame."""
    memory_mb: Annotated[int, Field(ge=256, le=2**30), OPERATIONAL] = 4096
    """Memory allowed to each process that decodes videos."""


class ColumnSettings(Section):
    prompt: str | None = None
    """The column of the question, as text or as messages, where it has none of the usual names."""
    answer: str | None = None
    """The column of the ground truth. A dot reaches into a struct."""
    images: Paths = []
    """The column of the images, or several."""
    videos: Paths = []
    """The column of the videos, or several."""
    source: str | None = None
    """The column that stands for `data_source`."""
    id: str | None = None
    """The column that names the question."""
    system: str | None = None
    """The column of the system message."""
    ignore: Paths = []
    """Columns that are not read."""


class DataSettings(Section):
    train: Annotated[Paths, OPERATIONAL] = []
    """A file, manifest, folder or glob, or a list of them. A manifest or a folder gives its `train` split."""
    val: Annotated[Paths, OPERATIONAL] = []
    """The same for validation."""
    media_root: Annotated[str | None, OPERATIONAL] = None
    """Where relative media paths start; by default the folder of the manifest or file."""
    allow_urls: Annotated[bool, OPERATIONAL] = False
    """Download the media that rows name by URL, into `~/.cache/reelrl`."""
    columns: ColumnSettings = ColumnSettings()
    encoding: Annotated[str, AfterValidator(_is_encoding)] = "utf-8"
    """Of JSON and CSV files that have no byte-order mark."""
    decimal_mark: Literal[".", ","] | None = None
    """With `,`, a CSV file's answer `1.234,5` is read as 1234.5."""
    split_pairs: bool = True
    """Make a question of each pair of turns in a LLaVA row. `false` keeps the row as one dialogue."""
    format_prompt: Annotated[str | None, OPERATIONAL] = None
    """A Jinja file that rewrites the last user message, which it gets as `content`."""
    weights: dict[str, NonNegativeFloat] = {}
    """Relative share of the draws for each `data_source`; by default its number of rows."""
    shuffle_blocks: PositiveInt = 64
    """Blocks (of up to 1,024 rows or about 16 MiB) that are held and shuffled together."""
    check_rows: Annotated[NonNegativeInt, OPERATIONAL] = 2000
    """Rows of each split that are checked before the model loads. Later rows are checked as they are drawn."""
    bad_media: Annotated[Literal["recover", "skip", "stop"], OPERATIONAL] = "recover"
    """For a medium that does not decode. `recover` tries other ways to read it, and then skips the row."""
    max_skip_rate: Annotated[Beta, OPERATIONAL] = 0.5
    """The run stops when it skips a larger share of a validation's rows, or of a step's (taken as 32 at least)."""
    image: ImageSettings = ImageSettings()
    video: VideoSettings = VideoSettings()


class JudgeSettings(Section):
    url: Annotated[str | None, OPERATIONAL] = None
    """Base URL of an OpenAI-style server, such as `http://127.0.0.1:8000/v1`."""
    model: str | None = None
    """The model to ask there."""
    api_key_env: Annotated[str, OPERATIONAL] = "JUDGE_API_KEY"
    """Environment variable that holds the key, if the server wants one."""


class RewardSettings(Section):
    function: str | None = None
    """`module:name` or `file.py:name`, called with verl's `compute_score` keywords for sources without a route."""
    routes: dict[str, Route] = {}
    """From a `data_source` (or a glob) to a reward, or to several with their weights."""
    clamp: tuple[float, float] | None = None
    """Lowest and highest total reward."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 30
    """Time allowed for one call of `math`, `judge` or your function."""
    workers: Annotated[PositiveInt, OPERATIONAL] = 4
    """Processes that make those calls."""
    max_error_rate: Annotated[Fraction, OPERATIONAL] = 0.5
    """The run stops when a larger share of a step's, or a validation's, rewards fail."""
    judge: JudgeSettings = JudgeSettings()

    @model_validator(mode="after")
    def _clamp_is_ordered(self) -> Self:
        if self.clamp and self.clamp[0] >= self.clamp[1]:
            raise ValueError("reward.clamp must be [low, high], with low below high")
        return self


class RolloutSettings(Section):
    engine: Annotated[Literal["embedded", "vllm", "sglang"], OPERATIONAL] = "embedded"
    """Where samples come from: the training process itself, or [servers](engines.md)."""
    url: Annotated[Addresses, OPERATIONAL] = []
    """Running servers, one or several. Without any, the trainer starts its own."""
    tensor_parallel: Annotated[PositiveInt, OPERATIONAL] = 1
    """GPUs for each server that the trainer starts."""
    samples: PositiveInt = 8
    """Samples for each prompt: the size of a group."""
    temperature: PositiveFloat = 1.0
    """Applies to sampling and to the trainer's log-probs alike."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that together have this probability."""
    top_k: NonNegativeInt = 0
    """Sample from this many tokens; 0 for all."""
    min_new_tokens: NonNegativeInt = 0
    """A reply can't end before it has this many tokens."""
    max_new_tokens: PositiveInt = 512
    """A reply is cut at this many tokens, in each turn."""
    max_turns: PositiveInt = 1
    """Most replies in an episode. Above 1, the model may call [tools](tools.md) in all but the last."""
    context: Annotated[PositiveInt | None, OPERATIONAL] = None
    """Most tokens in a prompt and all that follows it; by default the model's own limit."""
    min_room: Annotated[PositiveInt, OPERATIONAL] = 64
    """A prompt or an observation fits if it leaves this many tokens for the reply, or all that the reply may take."""
    overlong: Annotated[Literal["shrink", "skip", "stop"], OPERATIONAL] = "shrink"
    """For a prompt that does not fit. `shrink` takes fewer pixels and frames, and skips the row if need be."""
    batch_tokens: Annotated[PositiveInt, OPERATIONAL] = 65536
    """Most tokens (prompts and replies, over all samples) in one sampling batch."""
    repeatable: Annotated[bool, OPERATIONAL] = True
    """Keep the embedded engine's batches repeatable. `false` does not [wait for slow tools](tools.md#slow-tools)."""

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
    python: Annotated[str | None, OPERATIONAL] = None
    """The engine's environment, or its interpreter; by default the trainer's."""
    name: Annotated[str, OPERATIONAL] = "policy"
    """The name under which the model is served."""
    args: Annotated[list[str], BeforeValidator(_split_as_shell), OPERATIONAL] = []
    """More arguments for the engine's command line."""
    gpus: Annotated[list[NonNegativeInt], BeforeValidator(_split_at_commas), OPERATIONAL] = []
    """Each node's GPUs that only serve, counted after those that train. Without any, the same GPUs take turns."""
    port: Annotated[int, Field(ge=0, lt=65500), OPERATIONAL] = 0
    """The port of a node's first server; 0 takes any that are free."""
    memory: Annotated[float, Field(gt=0, lt=1), OPERATIONAL] = 0.8
    """The share of a GPU's memory that a server takes."""
    transport: Annotated[Literal["folder", "broadcast"], OPERATIONAL] = "folder"
    """How new weights reach the servers."""
    weights_dir: Annotated[str | None, OPERATIONAL] = None
    """The folder for them, such as `/dev/shm` for servers on the trainer's nodes; by default in the run's."""
    concurrency: Annotated[PositiveInt, OPERATIONAL] = 256
    """Requests that one rank has open at one server."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 1200
    """Time allowed for one request."""
    retries: Annotated[int, Field(ge=0, le=8), OPERATIONAL] = 2
    """How often a failed request is sent again."""
    restarts: Annotated[NonNegativeInt, OPERATIONAL] = 2
    """How often one batch is sampled again after a server was lost."""
    wait_s: Annotated[PositiveFloat, OPERATIONAL] = 900
    """Time allowed for a server to start, or to come back."""
    api_key_env: Annotated[str, OPERATIONAL] = "ROLLOUT_API_KEY"
    """Environment variable that holds the servers' key, if they want one."""
    max_gap: Annotated[PositiveFloat | None, OPERATIONAL] = None
    """A larger mean difference in log-probs stops the run; by default [set by the precision](engines.md#agreement)."""

    @model_validator(mode="after")
    def _gpus_differ(self) -> Self:
        if len(set(self.gpus)) < len(self.gpus):
            raise ValueError("server.gpus names a GPU twice; name each once")
        return self


class ToolSettings(Section):
    use: Paths = ["zoom", "clip"]
    """`zoom`, `clip`, and your own as `module:name` or `file.py:name`."""
    format: Literal["auto", "hermes", "xml", "grounding"] = "auto"
    """How calls are written. `auto` is `xml` if the chat template is Qwen3.5's, else `hermes`."""
    unit: Literal["fraction", "thousandths", "pixels", "view_pixels"] | None = None
    """Of a zoom's box. Required unless reelrl describes the tool: then `thousandths`, or for `grounding` `fraction`."""
    describe: bool = True
    """Describe the tools in the prompt of each row that does not do so itself."""
    observation: str | None = None
    """The text around a tool's `{result}`; `{turn}` counts from 0, and `{number}` counts returned images from 1."""
    min_pixels: PositiveInt | None = None
    """Qwen models enlarge a smaller crop to this; by default `data.image.min_pixels`."""
    clip_frames: PositiveInt = 8
    """Frames in a clip."""
    max_calls: PositiveInt = 4
    """Calls that are run after one turn."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 30
    """Time allowed for one call of your own tool."""
    workers: Annotated[PositiveInt, OPERATIONAL] = 4
    """Processes that make those calls."""

    @model_validator(mode="after")
    def _can_be_used(self) -> Self:
        if self.observation is not None and self.observation.count("{result}") != 1:
            raise ValueError("tools.observation must hold {result} once; add it where the tool's result goes")
        if self.format == "grounding" and ("zoom" not in self.use or set(self.use) - {"zoom", "clip"}):
            raise ValueError("tools.format=grounding can call only zoom; set tools.use=zoom, or another format")
        return self


class EnvSettings(Section):
    url: Annotated[Annotated[str, AfterValidator(_is_environment)] | None, OPERATIONAL] = None
    """An [OpenEnv server](environments.md) to train against, in place of `data`, `reward` and `tools`."""
    workers: Annotated[PositiveInt, OPERATIONAL] = 16
    """Sessions that are open at once, over all ranks."""
    system: str | None = None
    """A system message, such as the rules of the game."""
    text: Names = []
    """The observation's fields that the model reads. By default `text` if there is one, or else all but the images."""
    images: Names = []
    """Its fields that hold images. By default `images`, if there is one."""
    action: str | None = None
    """The action's field that gets the reply. By default its only one; with several, the reply has to hold JSON."""
    reset: dict[str, JsonValue] = {}
    """Keywords for each reset, beside its `seed`."""
    val_reset: dict[str, JsonValue] = {}
    """Further keywords in validation."""
    val_episodes: NonNegativeInt = 32
    """Validation plays the seeds from 0 up to this, and training never does."""
    reward: Literal["sum", "last"] = "sum"
    """Which of its steps' rewards an episode gets."""
    invalid_reward: float = 0.0
    """The reward of a step whose action is not valid."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 60
    """Time allowed for one reset or step."""
    wait_s: Annotated[PositiveFloat, OPERATIONAL] = 300
    """Time allowed for the server to come back, or to have room."""
    replays: Annotated[NonNegativeInt, OPERATIONAL] = 2
    """How often an episode whose connection is lost is played again from its start."""


class ObjectiveSettings(Section):
    advantage: Annotated[str, _name_or_function("grpo", "dr_grpo", "rloo", "ppo")] = "grpo"
    """`grpo`, `dr_grpo`, `rloo`, `ppo` (with a critic), or [your own](objectives.md#your-own-advantage-or-loss)."""
    loss: Annotated[str, _name_or_function("clipped", "gspo")] = "clipped"
    """`clipped` (a ratio for each token), `gspo`, or [your own](objectives.md#your-own-advantage-or-loss)."""
    clip_low: Fraction = 0.2
    """The ratio is clipped below at 1 - clip_low."""
    clip_high: NonNegativeFloat = 0.2
    """The ratio is clipped above at 1 + clip_high."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """In the `clipped` loss, the largest ratio that counts where the advantage is negative."""
    aggregation: Aggregation = "token-mean"
    """How token losses become one loss."""
    kl_coef: NonNegativeFloat = 0.0
    """Weight of `low_var_kl` to the starting model; at 0 no reference is loaded."""
    entropy_coef: NonNegativeFloat = 0.0
    """Weight of the entropy bonus."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Weigh each token's loss by the trainer's probability over the sampler's, up to this. verl's usual value is 2."""


class CriticSettings(Section):
    lr: NonNegativeFloat = 1e-5
    """Its learning rate, which stays constant."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """A longer gradient is scaled down to this."""
    warmup_steps: NonNegativeInt = 0
    """First steps in which only the critic learns."""
    clip: PositiveFloat = 0.5
    """The value loss gains nothing by moving a value further than this in one step."""
    gamma: Fraction = 1.0
    """The discount for each token."""
    lam: Fraction = 1.0
    """GAE's λ. At 1 a token's return is the discounted reward; at 0 it is the next token's value."""


class TrainSettings(Section):
    steps: Annotated[PositiveInt, OPERATIONAL] = 100
    """Rollout batches to train on."""
    data_epochs: Annotated[PositiveInt | None, OPERATIONAL] = None
    """Passes over `data.train`, each of as many whole steps as it has. A `train.steps` that is given limits them."""
    prompts_per_step: PositiveInt = 8
    """Groups in a step."""
    mini_batch_prompts: PositiveInt | None = None
    """Most groups in one optimizer update; by default the whole step."""
    epochs_per_step: PositiveInt = 1
    """Passes over a step's mini-batches."""
    refill_rounds: NonNegativeInt = 0
    """How many times a step may draw new questions to replace groups whose rewards are all equal."""
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises to its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls between the warm-up and `train.steps`."""
    min_lr_ratio: Fraction = 0.0
    """Where it falls to, as a share of the peak."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """A longer gradient is scaled down to this."""
    seed: int = 0
    """Decides the order of the data, the samples and LoRA's start."""
    shared_prefix: Annotated[bool, OPERATIONAL] = True
    """Run the tower and the prompt once for a group. `false` runs each sample whole."""
    reuse_mb: Annotated[NonNegativeInt, OPERATIONAL] = 1000
    """Has no effect. It is accepted so that older settings still load."""
    micro_batch_tokens: Annotated[PositiveInt, OPERATIONAL] = 8192
    """Tokens in one forward and backward pass. One prompt's tree [may exceed it](models.md#the-shared-prefix-path)."""
    logprob_chunk: Annotated[PositiveInt, OPERATIONAL] = 256
    """Tokens whose logits exist at one time."""
    save_freq: Annotated[NonNegativeInt, OPERATIONAL] = 10
    """Steps between checkpoints; the last step is saved too. 0 saves only when the run is stopped."""
    keep_checkpoints: Annotated[NonNegativeInt, OPERATIONAL] = 2
    """Newest checkpoints to keep; 0 keeps all."""
    test_freq: Annotated[NonNegativeInt, OPERATIONAL] = 10
    """Steps between validations, besides those before training and at the end. 0 turns all of them off."""

    @property
    def mini_batch(self) -> int:
        return min(self.mini_batch_prompts or self.prompts_per_step, self.prompts_per_step)

    @model_validator(mode="after")
    def _mini_batches_are_whole(self) -> Self:
        if self.prompts_per_step % self.mini_batch:
            raise ValueError("train.mini_batch_prompts must divide train.prompts_per_step; change one of them")
        return self


class ParallelSettings(Section):
    backend: Annotated[Literal["fsdp2", "zero1", "zero2", "zero3"], OPERATIONAL] = "fsdp2"
    """What shards the weights: PyTorch's FSDP2, or a stage of DeepSpeed's ZeRO."""
    replicas: Annotated[PositiveInt | None, OPERATIONAL] = None
    """Copies of the weights, each sharded over its ranks. By default one for each node, or on CPU for each rank."""
    rendezvous: Annotated[str, OPERATIONAL] = "env://"
    """Where the ranks meet: torchrun's address, or `file:///path` of a new file that all can see."""
    silence_s: Annotated[PositiveFloat, OPERATIONAL] = 120
    """A rank that gives no sign of life for this long is taken for dead."""


class GradientSettings(Section):
    method: Literal["none", "bf16", "powersgd"] = "none"
    """How gradients cross between replicas; `none` is dense float32."""
    rank: PositiveInt = 4
    """PowerSGD's rank."""


class ActivationSettings(Section):
    method: Literal["none", "powersgd", "mask"] = "none"
    """The codec between the language model's stages."""
    pp_size: Annotated[int, Field(ge=2)] = 8
    """Stages that the blocks are split into."""
    rank: PositiveInt | None = None
    """The projector's rank; by default 5% of the model's width."""
    drop: Beta = 0.95
    """The share of the channels that the mask drops."""
    rescale: bool = True
    """Divide the kept channels by 1 - drop."""
    exact_k: bool = False
    """Keep exactly the same number of channels for each token."""
    mask_recompute: bool = True
    """Mask the passes for old and reference log-probs too."""
    clean_cadence: NonNegativeInt = 0
    """Every this many steps, one runs without the codec; 0 for none."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the mask."""


class AnchorSettings(Section):
    enabled: bool = False
    """Keep a moving average of dense gradients, from earlier mini-batches and weights."""
    cadence: PositiveInt = 20
    """Optimizer steps between its passes."""
    delay: NonNegativeInt = 20
    """How many optimizer steps old its mini-batch is."""
    beta: Beta = 0.5
    """The weight of the old average."""
    owns_q: bool = True
    """Refit the projector on the anchor's dense passes, and not on the training passes."""
    lookahead: Literal["none", "fixed_linear"] = "none"
    """Extrapolate its weights to the present from its two newest snapshots."""
    strength: NonNegativeFloat = 1.0
    """How far; 1 is all the way."""


class MergerSettings(Section):
    method: Literal["none", "signed_ema"] = "none"
    """How the anchor's average corrects the gradient."""
    alpha: Fraction = 0.25
    """The weight of the gradient's own sign."""
    cadence: PositiveInt = 20
    """Optimizer steps between corrections."""


class CompressSettings(Section):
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
    reply: str = "{answer}"
    """What `reelrl sft` teaches for a row that ends without an assistant turn; `{answer}` is its ground truth."""


class EvalSettings(Section):
    samples: PositiveInt = 1
    """The k of mean@k."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the likeliest token."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """As `rollout.top_p`."""
    max_new_tokens: PositiveInt | None = None
    """By default `rollout.max_new_tokens`."""
    checkpoint: Annotated[str | None, OPERATIONAL] = None
    """For `reelrl eval`: a checkpoint folder, or `start` for the untrained model. By default the run's newest."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("eval.samples above 1 would repeat one answer; set eval.temperature above 0")
        return self


class RunSettings(Section):
    project: Annotated[str, OPERATIONAL] = "reelrl"
    """Names the default folder."""
    experiment: Annotated[str, OPERATIONAL] = "default"
    """Names the default folder."""
    dir: Annotated[str | None, OPERATIONAL] = None
    """The run's folder; by default `runs/<project>/<experiment>`."""
    branch_from: str | None = None
    """Another run's checkpoint folder to go on from, under these settings."""
    trackers: Annotated[list[Literal["wandb", "tensorboard"]], BeforeValidator(_split_at_commas), OPERATIONAL] = []
    """Where the metrics [also go](trackers-and-mirror.md): `wandb`, `tensorboard`, or both."""
    skip_checks: Annotated[list[SkippableCheck], BeforeValidator(_split_at_commas), OPERATIONAL] = []
    """[Preflight checks](preflight.md) to leave out: any of `release`, `versions`, `memory` and `disk`."""

    @property
    def folder(self) -> Path:
        return Path(self.dir).expanduser() if self.dir else Path("runs", self.project, self.experiment)


class MirrorSettings(Section):
    url: Annotated[Annotated[str, AfterValidator(_is_bucket)] | None, OPERATIONAL] = None
    """`s3://bucket/prefix`. The run is [mirrored](trackers-and-mirror.md#the-mirror) in `project/experiment` there."""
    endpoint: Annotated[Annotated[str, AfterValidator(_is_endpoint)] | None, OPERATIONAL] = None
    """For a service other than Amazon's, such as `https://ACCOUNT.r2.cloudflarestorage.com`."""
    wait_s: Annotated[PositiveFloat, OPERATIONAL] = 3600
    """How long a run that has ended waits for its last upload."""


class Settings(Section):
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
