"""Talk to SGLang by its native route. With reelrl's plugin it takes the trainer's patches, or else PNG images."""

import base64
import io
import uuid
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from reelrl.config import Settings
from reelrl.engines.base import EngineLost
from reelrl.engines.limits import RULES, LengthRule, Limit
from reelrl.engines.servers.broadcast import ProcessGroupBroadcast
from reelrl.engines.servers.http import RequestRefused, retrying
from reelrl.engines.servers.media_cache import PLUGIN, Payload
from reelrl.engines.servers.media_items import MediaItem
from reelrl.engines.servers.releases import Releases
from reelrl.engines.servers.server import Buckets, GenerateRequest, GenerateResponse, LaunchSpec, Server, ServerInfo
from reelrl.event_loop import gather
from reelrl.models.families import Family
from reelrl.models.families.pixels import CHANNELS
from reelrl.models.families.qwen import Qwen3VL

SCHEME, HANDSHAKE = "reelrl:", "reelrl plugin 1"  # as in the plugin, which can't import reelrl
RELEASE_TRIES = 6  # over about 8 s, in which an aborted pass has ended
INPUT_MARGIN = 6  # between its context, or a smaller cache, and the `max_req_input_len` that it reports


class Sglang(Server):
    """This client sends one request for each sample."""

    title, health_route = "SGLang", "/ready"
    releases = Releases(title, oldest="1.0", newest="1.0.1", fails_below="0.5.20")
    missing_route_hint = "give the address of an SGLang server of version 1.0 or later, or use `reelrl serve`"
    stale_features_hint = "start it with SGLANG_VLM_CACHE_SIZE_MB=0"
    batches_samples = False
    has_plugin = False

    @staticmethod
    def command(spec: LaunchSpec, settings: Settings) -> tuple[list[str], dict[str, str]]:
        server, rollout = settings.server, settings.rollout
        arguments = ["-m", "sglang.launch_server", "--model-path", str(spec.model), "--dtype", spec.dtype]
        arguments += ["--host", spec.host, "--port", str(spec.port), "--served-model-name", server.name]
        arguments += ["--tp-size", str(rollout.tensor_parallel), "--admin-api-key", spec.key]
        arguments += ["--sampling-defaults", "openai", "--log-level-http", "warning"]
        arguments += ["--context-length", str(rollout.context)] if rollout.context else []
        arguments += ["--mem-fraction-static", str(server.memory)] * spec.on_gpu
        arguments += ["--enable-memory-saver", "--enable-weights-cpu-backup"] * spec.can_sleep
        return arguments, {
            "PYTHONPATH": str(PLUGIN),
            "SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE": "reelrl_sglang",
            "SGLANG_HOST_IP": "127.0.0.1",
            # Otherwise its workers rendezvous on a port that listens on all interfaces.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (spec.scratch / "store").as_uri(),
        }

    @staticmethod
    def unsupported_reason(family: Family, settings: Settings, kinds: set[str]) -> str | None:
        if settings.rollout.min_new_tokens:
            return "SGLang's log-probs are not the policy's under rollout.min_new_tokens; unset it, or use vLLM"
        if family.sees_media and not isinstance(family, Qwen3VL):
            return "SGLang serves only Qwen's vision models, and text models; set rollout.engine=embedded or vllm"
        return None

    async def read_release(self) -> str:
        return str((await self.client.get("/server_info"))["version"])

    async def read_info(self) -> ServerInfo:
        server, model = await self.client.get("/server_info"), await self.client.get("/model_info")
        self._truncates = server["allow_auto_truncate"]
        self._takes_seeds = server["enable_deterministic_inference"]  # a seed needs that mode's kernels
        with suppress(RequestRefused):  # it checks the key before it reads the request, which is empty and harmless
            await self.client.post("/update_weights_from_disk")
        self.has_plugin = self.family.sees_media and await self._detect_plugin()
        context = server["max_req_input_len"] + INPUT_MARGIN
        # Where the KV cache is what limits the context, its scheduler reserves a page and a token of it.
        reserved = max(0, context + server["page_size"] + 1 - server["max_total_num_tokens"])
        rule = RULES["sglang"] if server["version"].startswith("0.") else LengthRule(INPUT_MARGIN, reserved)
        return ServerInfo(
            architecture=model["architectures"][0],
            limit=Limit(context, rule),
            dtype={"float": "float32", "half": "float16"}.get(server["dtype"], server["dtype"]),
            workers=server["tp_size"],
        )

    async def _detect_plugin(self) -> bool:
        body = {"input_ids": [0], "image_data": [SCHEME], "sampling_params": {"max_new_tokens": 0}}
        try:
            await self.client.post("/generate", body)
        except (RequestRefused, EngineLost) as error:
            return HANDSHAKE in str(error)
        return False

    def misconfiguration(self, kinds: set[str]) -> str | None:
        if self._truncates:
            return "silently truncates long prompts; start it without --allow-auto-truncate"
        if "video" in kinds and not self.has_plugin:
            return (
                "would choose a video's frames itself; start it with `reelrl serve`, or with "
                f"SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE=reelrl_sglang and {PLUGIN} on its PYTHONPATH"
            )
        return None

    def serialize(self, item: MediaItem) -> Payload:
        assert item.grid is not None
        if item.kind == "video" and (reason := self.misconfiguration({"video"})):
            raise RequestRefused(f"{self.url} {reason}")
        values = item.pixels.view(len(item.pixels), CHANNELS, -1)
        if not self.has_plugin:
            processor = self.family.processor.image_processor
            return Payload.of(_png(values, item.grid, processor.patch_size, processor.merge_size))
        tensors = {item.kind: values, "grid": torch.tensor([item.grid])}
        tensors |= self.family.normalisation(item.kind).tensors()
        tensors |= {} if item.seconds is None else {"seconds": torch.tensor([item.seconds])}
        return Payload.of(SCHEME + base64.b64encode(zlib.compress(safetensors.torch.save(tensors), 1)).decode())

    async def sample(self, request: GenerateRequest) -> list[GenerateResponse]:
        return await gather(self._sample(request, seed) for seed in request.seeds)

    async def _sample(self, request: GenerateRequest, seed: int) -> GenerateResponse:
        async with self.semaphore:
            found = await self.media.post("/generate", request.payloads, partial(self.body, request, seed))
        meta = found["meta_info"]
        finish = meta["finish_reason"]
        if finish["type"] == "abort" and finish.get("status_code") == 400:
            raise RequestRefused(f"{self.url} refused a request ({finish['message']}); see its log")
        return GenerateResponse(
            ids=found["output_ids"],
            logprobs=[entry[0] for entry in meta.get("output_token_logprobs") or ()],
            finish=finish["type"],
            prompt_length=meta["prompt_tokens"],
            prompt_ids=found.get("prompt_token_ids"),
            versions={str(meta["weight_version"])},
        )

    def body(self, request: GenerateRequest, seed: int, media: list[str]) -> dict[str, Any]:
        """Return the request's body, with this data or reference for each of its media."""
        params, ids = request.params, list(request.ids)
        for medium in () if self.has_plugin else reversed(request.media):  # it expands one placeholder for each image
            del ids[medium.start + 1 : medium.start + medium.item.length]
        parameters = {
            "sampling_seed": seed % 2**31 if self._takes_seeds else None,
            "max_new_tokens": params.max_new_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "stop_token_ids": request.stop_ids,
            "stop": params.stop_text,
            "no_stop_trim": True,
            "skip_special_tokens": False,
            "logit_bias": self.logit_bias,
        }
        body = {"input_ids": ids, "sampling_params": parameters, "return_logprob": True}
        return body | ({"image_data": media} if media else {}) | {"return_prompt_token_ids": True}

    async def weight_version(self) -> str:
        return str((await self.client.get("/model_info"))["weight_version"])

    async def load_from_folder(self, folder: Path, version: str) -> None:
        body = {"model_path": str(folder), "weight_version": version, "flush_cache": True, "abort_all_requests": True}
        await self.client.post("/update_weights_from_disk", body)

    async def load_from_broadcast(self, buckets: Buckets, version: str) -> None:
        await self._broadcast(buckets, "/begin_weight_update")
        await self.client.post("/end_weight_update")
        await self.client.post("/update_weight_version", {"new_version": version})

    async def _announce_bucket(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> None:
        body = {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": self._broadcaster.name}
        await self.client.post(
            "/update_weights_from_distributed", body | {"flush_cache": True, "abort_all_requests": True}
        )

    async def _init_group(self, device: torch.device) -> ProcessGroupBroadcast:
        name = f"reelrl-{uuid.uuid4().hex}"
        broadcaster = ProcessGroupBroadcast(
            self.url, device, 1 + self.info.workers, name, self.settings.server.timeout_s
        )
        group = {"master_address": broadcaster.address, "master_port": broadcaster.port, "backend": broadcaster.backend}
        group |= {"rank_offset": 1, "world_size": broadcaster.size, "group_name": name}
        await broadcaster.run_during(self.client.post("/init_weights_update_group", group), broadcaster.join)
        return broadcaster

    async def destroy_group(self) -> None:
        if broadcaster := self._broadcaster:
            self._broadcaster = None
            await self.client.post("/destroy_weights_update_group", {"group_name": broadcaster.name})

    async def sleep(self) -> None:
        """Free the memory, which SGLang refuses while it has requests. It is slow to notice those that we gave up."""
        await self.client.post("/abort_request", {"abort_all": True})
        await retrying(RequestRefused, RELEASE_TRIES)(self.client.post, "/release_memory_occupation")

    async def wake(self) -> None:
        await self.client.post("/resume_memory_occupation")


def _png(patches: Tensor, grid: tuple[int, int, int], side: int, merge: int) -> str:
    """Join Qwen's patches into a PNG data URL. They lie in squares of `merge`, and repeat the image in time."""
    _, down, across = grid
    squares = patches.view(down // merge, across // merge, merge, merge, 3, -1, side, side)[..., 0, :, :]
    pixels = squares.permute(0, 2, 5, 1, 3, 6, 4).reshape(down * side, across * side, 3)
    Image.fromarray(pixels.numpy()).save(file := io.BytesIO(), "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
