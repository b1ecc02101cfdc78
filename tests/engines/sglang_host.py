"""Runs `sglang generate` through SGLang's own parser, loader and stages, in one process."""

import socket

import torch

from tests.engines import host


def run(command):
    parser = FlexibleArgumentParser()
    generate.add_multimodal_gen_generate_args(parser)
    on_cpu = [
        "--dit-precision=fp32",
        "--vae-precision=fp32",
        "--text-encoder-precisions=fp32",
        "--generator-device=cpu",
    ]
    sys.argv = [*command, *on_cpu]  # it reads them again
    calls = []

    class InProcess:
        """Takes the place of the client, which would start a scheduler and its workers."""

        @staticmethod
        def from_pretrained(model_path, server_args, local_mode):
            set_global_server_args(server_args)
            with socket.socket() as free:
                free.bind(("127.0.0.1", 0))
                port = free.getsockname()[1]
            self = InProcess()
            self.settings, self.pipeline = server_args, GPUWorker(0, 0, port, server_args).pipeline
            return self

        def generate(self, sampling_params_kwargs):
            settings, modules = self.settings, self.pipeline.modules
            experts = {name: modules.get(name) for name in ("transformer", "transformer_2")}
            assert type(experts["transformer"]).__module__.startswith("sglang"), "it fell back"
            settings.pipeline_config.in_channels = 16  # LTX-2's is fixed at the real size
            recorded = host.record(experts)
            (sampling_params_kwargs["prompt"],) = sampling_params_kwargs["prompt"]
            sampling = SamplingParams.from_user_sampling_params_args(
                settings.model_path, server_args=settings, **sampling_params_kwargs
            )
            self.pipeline.forward(prepare_request(settings, sampling), settings)
            calls.extend(recorded)
            return []

        def shutdown(self):
            pass

    generate.DiffGenerator = InProcess
    generate.generate_cmd(*parser.parse_known_args(sys.argv[2:]))
    return calls


if __name__ == "__main__":
    import sys

    host.open_engine("sglang", "sglang")
    from sglang.multimodal_gen.configs.sample.sampling_params import SamplingParams
    from sglang.multimodal_gen.registry import get_registered_pipeline_names
    from sglang.multimodal_gen.runtime.entrypoints.cli import generate
    from sglang.multimodal_gen.runtime.entrypoints.utils import prepare_request
    from sglang.multimodal_gen.runtime.layers.quantization import modelopt_quant
    from sglang.multimodal_gen.runtime.loader import transformer_load_utils
    from sglang.multimodal_gen.runtime.managers.gpu_worker import GPUWorker
    from sglang.multimodal_gen.runtime.server_args import set_global_server_args
    from sglang.multimodal_gen.runtime.utils.argparse import FlexibleArgumentParser

    # It builds a packed model in bf16, which would hide small errors.
    transformer_load_utils._resolve_target_param_dtype = lambda **_: torch.float32
    get_registered_pipeline_names()  # which imports them, once for all jobs
    host.stand_in_for_kernels(modelopt_quant.ModelOptFp4LinearMethod)
    host.stand_in_for_kernels(modelopt_quant.ModelOptFp8LinearMethod)
    host.serve(run)
