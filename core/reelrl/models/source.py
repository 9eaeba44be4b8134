"""Find a model's files, here or on the Hub, without importing torch."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from reelrl.config.schema import ModelSettings
from reelrl.errors import InputError, brief
from reelrl.files import file_digests, joint_digest, text_encoding
from reelrl.models.adapter_files import CONFIG, StoredAdapter, find_adapter
from reelrl.models.download import download
from reelrl.release.hashing import Expected, compare
from reelrl.release.pins import MODEL_FILES, pinned_files

NAMED_TEMPLATES = "additional_chat_templates/*.jinja"


@dataclass(frozen=True)
class ModelSource:
    """A ModelSource is the local folder of a model, under the name that the user gave."""

    name: str
    folder: Path
    adapter: StoredAdapter | None = None  # that training starts from
    chat_template: str | None = None  # the Jinja text that replaces the folder's

    @cached_property
    def files(self) -> dict[Path, str]:
        """Return the digest of each of the model's files, and of its adapter's."""
        paths = sorted(path for pattern in MODEL_FILES for path in self.folder.absolute().glob(pattern))
        paths += self.adapter.files if self.adapter else []
        return dict(zip(paths, file_digests(paths), strict=True))

    @property
    def digest(self) -> str:
        """Return a digest that identifies the weights, configuration, tokenizer and template, wherever they lie."""
        parts = [f"{path.name} {digest}" for path, digest in self.files.items()]
        return joint_digest(parts if self.chat_template is None else [*parts, self.chat_template])

    @property
    def digests(self) -> dict[str, str]:
        """Return `digest`, and one of the named chat templates if there are any. Stored runs may lack the second."""
        paths = sorted(self.folder.glob(NAMED_TEMPLATES))
        named = [f"{path.name} {digest}" for path, digest in zip(paths, file_digests(paths), strict=True)]
        return {"model": self.digest} | ({"model.chat_templates": joint_digest(named)} if named else {})


def find_model(settings: ModelSettings, weights: bool = True) -> ModelSource:
    """Find or download the model. Without `weights`, only its configuration and processor are needed."""
    if not settings.path:
        raise InputError("model.path is not set; give a transformers folder or a Hub name")
    adapter, template = find_adapter(settings.lora, weights), _read_template(settings)  # before the large download
    folder = Path(settings.path).expanduser()
    if not folder.exists() and (settings.revision or not weights):
        folder = _download(settings.path, settings.revision, weights)
    elif not folder.exists():
        folder = _download_pinned(settings.path)
    if (folder / CONFIG).is_file() and not (folder / "config.json").is_file():
        raise InputError(
            f"model.path: {settings.path} is an adapter; give it as model.lora.adapter, beside its base model"
        )
    if not (folder / "config.json").is_file():
        raise InputError(f"model.path: {settings.path} has no config.json; give a transformers model's folder")
    for name in weight_files(folder) if weights else ():
        if not (folder / name).is_file():
            raise InputError(f"model.path: {folder / name} does not exist; copy it, or save the model as safetensors")
    return ModelSource(settings.path, folder, adapter, template)


def _download_pinned(name: str) -> Path:
    """Download a model and check it against its pins. A mirror may serve only `main`, so the digests decide."""
    files = [(entry, entry.upstream) for entry in pinned_files(name) if entry.upstream]
    try:
        folder = _download(name, files[0][1].revision if files else None)
    except InputError:
        if not files:
            raise
        folder = _download(name, None)
    expected = [Expected(upstream.path, entry.sha256, entry.size) for entry, upstream in files]
    for path, problem in compare(folder, expected).items():
        raise InputError(
            f"model.path: {folder / path} {problem}, so this is not the pinned {name}; delete it to download it again, "
            "or set model.revision=main to take what the Hub has"
        )
    return folder


def _download(name: str, revision: str | None, weights: bool = True) -> Path:
    folder = download("model.path", name, revision, MODEL_FILES, ["*/*"] if weights else ["*/*", "*.safetensors"])
    download("model.path", name, revision, [NAMED_TEMPLATES])  # the one subfolder that is needed
    return folder


def _read_template(settings: ModelSettings) -> str | None:
    if not settings.chat_template:
        return None
    path = Path(settings.chat_template).expanduser()
    try:
        return path.read_text(encoding=text_encoding(path.read_bytes()))
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"model.chat_template: {path!s:.200} can't be read ({brief(error):.100}); give a Jinja file"
        ) from error


def weight_files(folder: Path) -> list[str]:
    """Return the names of the safetensors files that the folder should have."""
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return ["model.safetensors"]
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is damaged ({brief(error)}); copy it again") from error
