"""Define the `data` settings."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from reelrl.config.schema.base import OPERATIONAL, Beta, Paths, Section


def _is_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ValueError("not a text encoding; give one such as cp1252, gbk or shift_jis") from error
    return name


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
    timestamps: Literal["from_video", "from_cut"] = "from_video"
    """Where the model's times count from: the video's first frame, or the row's `video_start`."""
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
    task: str | None = None
    """The column of [Harbor tasks'](environments.md#harbor-tasks) folders. Use a dot for a field of a struct."""
    ignore: Paths = []
    """Columns that are not read."""


class DataSettings(Section):
    """These settings say where the rows are, and how they are read."""

    train: Annotated[Paths, OPERATIONAL] = []
    """The training data: a file, manifest, folder, glob or Hub name, or a list. Of several splits, it takes `train`."""
    val: Annotated[Paths, OPERATIONAL] = []
    """The validation data, in the same forms."""
    val_fraction: Beta = 0.0
    """In place of `data.val`, validate on this share of each source's rows in `data.train`, and never train on them."""
    max_train_rows: PositiveInt | None = None
    """Train on only this many rows (verl's `train_max_samples`): random ones, or without `data.shuffle` the first."""
    max_val_rows: PositiveInt | None = None
    """Validate on only this many rows (verl's `val_max_samples`), which are chosen in the same way."""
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
    system_prompt: str | None = None
    """A system message for every row. A row's own system message follows it, after an empty line."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Variables for the chat template, such as `enable_thinking` (verl's `apply_chat_template_kwargs`)."""
    max_prompt_tokens: Annotated[PositiveInt | None, OPERATIONAL] = None
    """The most tokens in a prompt (verl's `max_prompt_length`). `rollout.overlong` says what a longer one gets."""
    limit_chars: Annotated[PositiveInt, OPERATIONAL] = 1_000_000
    """A row whose messages and reply have more characters is refused before it is tokenized."""
    weights: dict[str, NonNegativeFloat] = {}
    """The relative sampling weight of each `data_source`. By default it is the source's number of rows."""
    shuffle: bool = True
    """Draw the rows in a new random order in each epoch. With `false`, they are drawn in the order of the files."""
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

    @model_validator(mode="after")
    def _has_one_validation_set(self) -> Self:
        if self.val and self.val_fraction:
            raise ValueError("data.val and data.val_fraction both give the validation rows; unset one of them")
        return self

    @model_validator(mode="after")
    def _thinking_is_a_switch(self) -> Self:
        if not isinstance(self.chat_template_kwargs.get("enable_thinking", False), bool):
            raise ValueError("data.chat_template_kwargs.enable_thinking must be true or false")
        return self

    @property
    def has_val(self) -> bool:
        """Return whether there are validation rows, in files of their own or held out of the training data."""
        return bool(self.val or self.val_fraction)
