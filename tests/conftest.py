import os
import re
import shutil
from functools import cache

import pytest

from hub_server import Hub
from reelrl.config import load_settings
from samples import SMALL_MEDIA, mixed_rows, noise, noise_video, question, write_rows

# What torchrun and Slurm set, and what commands/*.sh and reelrl read. This is done at start-up, not in a fixture,
# because test modules copy the environment when they are imported. The GPU tests need CUDA_VISIBLE_DEVICES.
CALLERS_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|(TORCHELASTIC|TORCH_ELASTIC|PET|SLURM)_\w+"
    r"|NNODES|NODE_RANK|NGPUS_PER_NODE|GLOO_SOCKET_IFNAME|PYTHON|MODEL_PATH|(TRAIN|VAL)_INDEX|(PROJECT|EXP)_NAME"
    r"|(SAVE|TEST)_FREQ|ROLLOUT_ENGINE|GEN_TP|SERVING_GPUS|SERVED_MODEL_NAME|NUM_WORKERS|REELRL_LAUNCH"
    r"|HARBOR_(AGENT|ENVIRONMENT)_IMPORT_PATH|K8S_(KUBECONFIG|NAMESPACE)"
    r"|(JUDGE|ROLLOUT)_API_KEY|WANDB_(PROJECT|MODE|API_KEY|BASE_URL|IDENTITY_TOKEN_FILE)|NETRC|AWS_ENDPOINT_URL"
)
for variable in list(filter(CALLERS_VARIABLES.fullmatch, os.environ)):
    del os.environ[variable]

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """From a tiny model's name to its folder."""
    import tiny

    return cache(lambda name: tiny.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def make_policy(model_folder):
    """From a tiny model's name, or a model's path, and settings to (Policy, Settings). On the CPU unless told."""
    from reelrl.models.families import load_family
    from reelrl.models.policy import Policy
    from reelrl.models.source import find_model

    def make(name, *arguments):
        path = name if "/" in str(name) else model_folder(name)
        settings = load_settings([f"model.path={path}", "model.device=cpu", *SMALL_MEDIA, *arguments])
        source = find_model(settings.model)
        return Policy(source, load_family(source, settings.data.chat_template_kwargs), settings), settings

    return make


@pytest.fixture(scope="session")
def questions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    long, short = noise_video(folder / "long.mp4", 8), noise_video(folder / "short.mp4", 4)
    return {
        "text": question("Why?"),
        "image": question("Look: <image> What is this?", [noise(128, 64)]),
        "video": question("<video>What happens last in this clip?", videos=[long]),
        "both": question("<video> then <image> and <video>. Compare.", [noise(64, 96, 1)], [long, short]),
    }


@pytest.fixture(scope="session")
def mixed_shard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return write_rows(folder / "rows.parquet", mixed_rows(folder), row_group_size=4)


@pytest.fixture
def decoding_here(monkeypatch):
    """For tests that patch the decoder, which a worker process would not see."""
    monkeypatch.setattr("reelrl.media.decoders.call", lambda function, arguments, *_: (function(*arguments), 0))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        for key in [key for key in os.environ if key.startswith("HF_")]:
            monkeypatch.delenv(key)
        variables = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "hf", "no_proxy": "127.0.0.1"}
        for key, value in (variables | {"HF_HUB_DISABLE_XET": 1, "HF_HUB_DISABLE_TELEMETRY": 1}).items():
            monkeypatch.setenv(key, str(value))
        yield server
        server.shutdown()


@pytest.fixture
def hub_here(hub, tmp_path, monkeypatch):
    """The mock Hub, for a client that this process has imported already, and so has read its variables."""
    from huggingface_hub import close_session, constants

    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    close_session()
    return hub


@pytest.fixture
def scratch(tmp_path):
    """For tests that leave gigabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture
def run_arguments(model_folder, mixed_shard, tmp_path):
    """From a run's name and further settings to the arguments of a short run on 12 mixed rows."""

    def make(name, *arguments, model="qwen3_vl"):
        return [
            f"model.path={model_folder(model)}",
            "model.device=cpu",
            f"data.train={mixed_shard}",
            *SMALL_MEDIA,
            "reward.function=toy_rewards:letters",
            "reward.workers=1",
            "rollout.samples=4",
            "rollout.max_new_tokens=6",
            "train.prompts_per_step=4",
            "train.steps=2",
            "train.lr=1e-3",
            f"run.dir={tmp_path / name}",
            *arguments,
        ]

    return make
