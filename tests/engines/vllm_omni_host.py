"""Runs `vllm serve` and a request through vLLM-Omni's own parser, handler, loader and pipeline."""

import asyncio
import json
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import torch

from tests.engines import host


class Sampled(Exception):
    """Ends the handler before it encodes a video."""


def run(serve, curl):
    parser = TrackingArgumentParser()
    OmniServeCommand().subparser_init(parser.add_subparsers(dest="subparser"))
    options = vars(parser.parse_args([*serve[1:], "--dtype=float32", "--enforce-eager"]))
    keys = ("model_class_name", "diffusion_quantization_config", "dtype", "enforce_eager")
    config = OmniDiffusionConfig.from_kwargs(
        extras={}, model=options["model_tag"], **{k: options[k] for k in keys}
    )
    config.enrich_config()
    worker = DiffusionWorker(0, 0, config)
    pipeline = worker.model_runner.pipeline
    calls = host.record({n: getattr(pipeline, n, None) for n in ("transformer", "transformer_2")})

    form = dict(v.split("=", 1) for flag, v in pairwise(curl) if flag.startswith("--form"))
    assert form.keys() <= signature(_parse_video_form).parameters.keys()
    picture = form.pop("input_reference", None)
    picture = picture and ReferenceImage(data=Image.open(picture[1:]))
    form |= {key: json.loads(form[key]) for key in ("extra_params", "lora") if key in form}

    async def generate(prompt, sampling, request_id, **_):
        request = OmniDiffusionRequest(prompt, sampling, request_id)
        if prepare := get_diffusion_pre_process_func(config):
            request = prepare(request)
        worker.execute_model(request, config)
        raise Sampled

    handler = OmniOpenAIServingVideo(SimpleNamespace(od_config=config))
    handler._run_generation = generate
    with suppress(Sampled):
        asyncio.run(
            handler._run_and_extract(VideoGenerationRequest(**form), "a", reference_image=picture)
        )
    return calls


if __name__ == "__main__":
    import sys
    from contextlib import suppress
    from inspect import signature
    from unittest.mock import MagicMock

    from PIL import Image

    host.open_engine("vllm-omni", "vllm")
    sys.modules["xgrammar"] = sys.modules["llguidance"] = MagicMock()
    from vllm.model_executor.layers.quantization import modelopt
    from vllm.platforms import current_platform
    from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl
    from vllm_omni.diffusion.data import OmniDiffusionConfig
    from vllm_omni.diffusion.registry import get_diffusion_pre_process_func
    from vllm_omni.diffusion.request import OmniDiffusionRequest
    from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker
    from vllm_omni.entrypoints.cli.serve import OmniServeCommand, TrackingArgumentParser
    from vllm_omni.entrypoints.openai.protocol.videos import VideoGenerationRequest
    from vllm_omni.entrypoints.openai.serving_video import OmniOpenAIServingVideo, ReferenceImage
    from vllm_omni.entrypoints.openai.video.generation.helpers import _parse_video_form
    from vllm_omni.platforms import current_omni_platform

    platform = type(current_omni_platform)  # it has none for a CPU
    platform.dist_backend = "gloo"
    for name in ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"):
        setattr(platform, name, staticmethod(lambda *_: None))
    for name in ("get_current_memory_usage", "max_memory_reserved", "max_memory_allocated"):
        setattr(platform, name, staticmethod(lambda *_: 0))
    type(current_platform).get_current_memory_usage = staticmethod(lambda *_: 0)
    SDPAImpl.forward = SDPAImpl.forward_cuda
    platform.get_device_count = staticmethod(lambda: 1)
    sdpa = "vllm_omni.diffusion.attention.backends.sdpa.SDPABackend"
    platform.get_diffusion_attn_backend_cls = staticmethod(lambda *_, **__: sdpa)
    from vllm.lora import lora_model
    from vllm_omni.diffusion.models.wan2_2 import pipeline_wan2_2_i2v

    lora_model.PIN_MEMORY = False
    to_tensor = lambda image: torch.tensor(np.array(image)).permute(2, 0, 1) / 255  # noqa: E731
    pipeline_wan2_2_i2v.TF = SimpleNamespace(to_tensor=to_tensor)  # torchvision's
    modelopt.select_linear_kernel = MagicMock()
    modelopt.expose_input_quant_key = MagicMock()
    host.stand_in_for_kernels(modelopt.ModelOptLinearMethod)
    host.serve(run)
