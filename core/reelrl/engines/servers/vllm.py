"""Talk to vLLM by its token route. It gets the trainer's own pixel tensors, so that its processor never runs."""

import base64
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import torch
from torch import Tensor

from reelrl.config import Settings
from reelrl.engines.limits import RULES, Limit
from reelrl.engines.servers.broadcast import NcclBroadcast
from reelrl.engines.servers.media_cache import PLUGIN, Payload
from reelrl.engines.servers.media_items import MediaItem
from reelrl.engines.servers.releases import Releases
from reelrl.engines.servers.server import (
    Buckets,
    GenerateRequest,
    GenerateResponse,
    LaunchSpec,
    Server,
    ServerInfo,
    dtype_name,
)
from reelrl.event_loop import gather
from reelrl.models.families import Family
from reelrl.models.families.qwen import INPUTS, Qwen3VL
from reelrl.models.families.smolvlm import SmolVLM
from reelrl.types import KINDS, MediaKind

GENERATE = "/inference/v1/generate"
RAW_VIEW = 3  # the msgpack extension in which vLLM takes a tensor's bytes
RELOAD_MODE = "VLLM_RELOAD_MODE"  # in its other modes, vLLM may refuse an update that lacks some of the weights


def _truncates_distribution(settings: Settings) -> bool:
    """Return whether sampling masks tokens out. vLLM then normalises its log-probs again, and the trainer does not."""
    rollout, validation = settings.rollout, settings.eval
    truncates_validation = validation.top_p < 1 and validation.temperature > 0
    return bool(rollout.top_p < 1 or rollout.top_k or rollout.min_new_tokens or truncates_validation)


class Vllm(Server):
    """This client asks for all samples of a prompt in one request."""

    title, health_route = "vLLM", "/health"
    releases = Releases(title, oldest="0.32", newest="0.36.0", fails_below="0.30")
    missing_route_hint = (
        "start vLLM 0.32 or later with VLLM_SERVER_DEV_MODE=1 and --enable-scale-out, or use `reelrl serve`"
    )
    stale_features_hint = "restart it, without a cache of encoder outputs that outlives a pause"
    batches_samples = True

    @staticmethod
    def command(spec: LaunchSpec, settings: Settings) -> tuple[list[str], dict[str, str]]:
        server, rollout = settings.server, settings.rollout
        arguments = ["-m", "vllm.entrypoints.cli.main", "serve", str(spec.model), "--dtype", spec.dtype]
        arguments += ["--host", spec.host, "--port", str(spec.port), "--served-model-name", server.name]
        arguments += ["--tensor-parallel-size", str(rollout.tensor_parallel), "--enable-scale-out"]
        arguments += ["--generation-config", "vllm", "--disable-uvicorn-access-log"]
        arguments += ["--middleware", "reelrl_media.MediaCache"]
        arguments += ["--logprobs-mode", "raw_logprobs" if _truncates_distribution(settings) else "processed_logprobs"]
        arguments += ["--max-model-len", str(rollout.context or -1)]  # -1: the model's own, or as much as fits
        arguments += ["--gpu-memory-utilization", str(server.memory)] * spec.on_gpu
        arguments += ["--enable-sleep-mode"] * spec.can_sleep
        arguments += ["--weight-transfer-config", '{"backend": "nccl"}'] * (server.transport == "broadcast")
        variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        return arguments, variables | {RELOAD_MODE: "layerwise", "PYTHONPATH": str(PLUGIN)}

    @staticmethod
    def unsupported_reason(family: Family, settings: Settings, kinds: set[str]) -> str | None:
        correction = settings.sampler_correction
        if _truncates_distribution(settings) and correction and settings.rollout.temperature != 1:
            return (
                "with top_p, top_k or min_new_tokens, vLLM gives log-probs only at temperature 1, so that "
                f"{correction} would weigh wrongly; unset one of them, or set rollout.temperature=1"
            )
        if kinds and not isinstance(family, Qwen3VL | SmolVLM):
            return "vLLM gets media only for Qwen and SmolVLM models; set rollout.engine=embedded"
        if isinstance(family, SmolVLM):
            tile = family.config.vision_config.image_size**2
            if small := sorted(kind for kind in kinds if getattr(settings.data, kind).max_pixels < tile):
                return f"vLLM takes this model's tiles only at their full size; set data.{small[0]}.max_pixels={tile}"
        return None

    async def read_release(self) -> str:
        return str((await self.client.get("/version"))["version"])

    async def read_info(self) -> ServerInfo:
        found = await self.client.get("/server_info?config_format=json")
        config = found["vllm_config"]
        model, parallel = config["model_config"], config["parallel_config"]
        self._max_num_seqs = config["scheduler_config"]["max_num_seqs"]
        self._takes_broadcast = config.get("weight_transfer_config") is not None
        self._normalises = (model["multimodal_config"] or {}).get("mm_device_do_normalize")
        layers = await self.client.post("/collective_rpc", {"method": "get_model_inspection"}, idempotent=True)
        name = layers["results"][0].partition("(")[0]
        is_generic = name.startswith("Transformers") or (name == "LlamaForCausalLM" and not self.family.sees_media)
        return ServerInfo(
            architecture=None if is_generic else name,
            limit=Limit(model["max_model_len"], RULES["vllm"]),
            dtype=str(model["dtype"]).removeprefix("torch."),
            workers=parallel["world_size"] * parallel["data_parallel_size"],
            raw_logprobs=model["logprobs_mode"] != "processed_logprobs",
            takes_partial_updates=found.get("vllm_env", {}).get(RELOAD_MODE, "layerwise") == "layerwise",
        )

    def misconfiguration(self, kinds: set[str]) -> str | None:
        settings, correction = self.settings, self.settings.sampler_correction
        if not self.info.raw_logprobs and _truncates_distribution(settings):
            return (
                "normalises its log-probs again after top_p, top_k and min_new_tokens, and the trainer does not; "
                "unset those, or start it with --logprobs-mode raw_logprobs"
            )
        if self.info.raw_logprobs and correction and settings.rollout.temperature != 1:
            return (
                f"gives log-probs before the temperature, so that {correction} would weigh wrongly; "
                "start it with --logprobs-mode processed_logprobs"
            )
        if settings.server.transport == "broadcast" and not self._takes_broadcast:
            return """takes no broadcast; start it with --weight-transfer-config '{"backend": "nccl"}'"""
        return None

    def serialize(self, item: MediaItem) -> Payload:
        kind, pixels = _modality(item), self._pixels(item)
        if item.grid:
            fields = dict(zip(INPUTS[kind], (_flat(pixels), _batched(item.grid)), strict=True))
            fields |= {"second_per_grid_ts": _batched(item.seconds)} if kind == "video" else {}
        else:
            mask = torch.ones_like(pixels[:, 0], dtype=torch.bool)
            fields = {"pixel_values": _flat(pixels), "pixel_attention_mask": _flat(mask), "num_patches": _batched(1)}
        return Payload.of(base64.b64encode(msgpack.packb(fields)).decode())

    def _pixels(self, item: MediaItem) -> Tensor:
        """Return floats in the server's dtype, or the values from which the server's own normalisation makes those."""
        own = self.family.normalisation(item.kind if item.grid else "image")
        if not (item.grid and self._normalises):
            return own.apply(item.pixels).to(getattr(torch, self.info.dtype))
        image, video = (self.family.normalisation(kind) for kind in KINDS)
        if image == video:
            return item.pixels
        # The server normalises videos with the images' constants, and batches only one dtype.
        return item.pixels.float() if own == image else image.undo(own.apply(item.pixels))

    async def sample(self, request: GenerateRequest) -> list[GenerateResponse]:
        size = self._max_num_seqs
        parts = await gather(
            self._sample(request, request.seeds[i : i + size]) for i in range(0, len(request.seeds), size)
        )
        return [reply for part in parts for reply in part]

    async def _sample(self, request: GenerateRequest, seeds: Sequence[int]) -> list[GenerateResponse]:
        async with self.semaphore:
            found = await self.media.post(GENERATE, request.payloads, partial(self.body, request, seeds))
        return [
            GenerateResponse(
                ids=choice["token_ids"],
                logprobs=[entry["logprob"] for entry in (choice["logprobs"] or {}).get("content") or ()],
                finish=choice["finish_reason"],
                prompt_length=len(found["prompt_token_ids"]),
                prompt_ids=found["prompt_token_ids"],
                versions={span["version"] for span in choice.get("weight_versions") or ()},
            )
            for choice in sorted(found["choices"], key=lambda choice: choice["index"])
        ]

    def body(self, request: GenerateRequest, seeds: Sequence[int], media: list[str]) -> dict[str, Any]:
        """Return the request's body, with this data or reference for each of its media."""
        params = request.params
        parameters = {
            "n": len(seeds),
            "seed": seeds[0] % 2**62,  # vLLM gives the other samples the seeds that follow
            "max_tokens": params.max_new_tokens,
            "min_tokens": min(params.min_new_tokens, params.max_new_tokens),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "logprobs": 0,
            "stop_token_ids": request.stop_ids,
            "logit_bias": self.logit_bias,
        } | ({"stop": [params.stop_text], "skip_special_tokens": False} if params.stop_text else {})
        features: dict[str, dict[str, list[Any]]] = {"mm_hashes": {}, "mm_placeholders": {}, "kwargs_data": {}}
        for medium, data in zip(request.media, media, strict=True):
            kind, digest = _modality(medium.item), medium.payload.digest
            place = {"offset": medium.start, "length": medium.item.length}
            for by_kind, value in zip(features.values(), (digest, place, data), strict=True):
                by_kind.setdefault(kind, []).append(value)
        body = {"token_ids": request.ids, "sampling_params": parameters, "return_token_ids": True}
        return body | ({"features": features} if request.media else {})

    async def weight_version(self) -> str:
        return str((await self.client.get("/weight_info"))["weight_version"])

    async def load_from_folder(self, folder: Path, version: str) -> None:
        await self._pause()
        await self.client.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        await self._resume(version)

    async def load_from_broadcast(self, buckets: Buckets, version: str) -> None:
        await self._pause()
        await self._broadcast(buckets, "/start_weight_update")
        await self.client.post("/finish_weight_update")
        await self._resume(version)

    async def _announce_bucket(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> None:
        await self.client.post(
            "/update_weights", {"update_info": {"names": names, "dtype_names": dtypes, "shapes": shapes}}
        )

    async def _init_group(self, device: torch.device) -> NcclBroadcast:
        broadcaster = NcclBroadcast(self.url, device, 1 + self.info.workers)
        group = {
            "nccl_unique_id_b64": base64.b64encode(broadcaster.id).decode(),
            "rank_offset": 1,
            "world_size": broadcaster.size,
        }
        await broadcaster.run_during(
            self.client.post("/init_weight_transfer_engine", {"init_info": group}), broadcaster.join
        )
        return broadcaster

    async def destroy_group(self) -> None:
        if broadcaster := self._broadcaster:
            self._broadcaster = None
            try:
                await self.client.post("/shutdown_weight_transfer_engine")
            finally:
                await broadcaster.close()

    async def _pause(self) -> None:
        await self.client.post("/pause?mode=abort&clear_cache=true")  # the prefix cache and the encoder's

    async def _resume(self, version: str) -> None:
        await self.client.post("/update_weight_version", {"new_version": version})
        await self.client.post("/resume")

    async def sleep(self) -> None:
        await self.client.post("/sleep?level=1")

    async def wake(self) -> None:
        await self.client.post("/wake_up")


def _modality(item: MediaItem) -> MediaKind:
    """Return what an item is to vLLM. Qwen3's pair of frames goes as an image, since the ids hold its time."""
    return "video" if item.seconds is not None else "image"


def _field(tensor: Tensor, kind: str, **options: Any) -> dict[str, Any]:
    raw = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return {"data": (dtype_name(tensor), list(tensor.shape), msgpack.ExtType(RAW_VIEW, raw)), "field": (kind, options)}


def _flat(tensor: Tensor) -> dict[str, Any]:
    return _field(tensor, "flat", slices=[[(0, len(tensor), None)]], dim=0, keep_on_cpu=False)


def _batched(value: Any) -> dict[str, Any]:
    return _field(torch.tensor(value), "batched", keep_on_cpu=True)
