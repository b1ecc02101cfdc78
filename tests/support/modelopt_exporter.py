"""`python modelopt_exporter.py PIPELINE OUT...`: ModelOpt's own exports of a tiny Wan.

It is a program of its own, since importing ModelOpt patches diffusers. Each OUT is named for its
format, and the layers are those of the blocks.
"""

import copy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(sys.prefix, "readers")))

import modelopt.torch.quantization as mtq
import torch
from diffusers import WanPipeline
from modelopt.torch.export import export_hf_checkpoint

CONFIGS = {
    "nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "w4a16": mtq.W4A16_NVFP4_CFG,
    "fp8": mtq.FP8_DEFAULT_CFG,
    "rows": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "mixed": mtq.NVFP4_DEFAULT_CFG,
}


def forward(model):
    model(torch.randn(1, 16, 2, 4, 4), torch.tensor([500.0]), torch.randn(1, 8, 32))


for out in map(Path, sys.argv[2:]):
    pipeline, config = WanPipeline.from_pretrained(sys.argv[1]), copy.deepcopy(CONFIGS[out.name])
    pipeline.transformer.to(torch.bfloat16).float()  # videodit rounds from bf16
    rules = [
        rule | {"quantizer_name": f"blocks.{rule['quantizer_name']}"}
        for rule in config["quant_cfg"]
        if rule.get("quantizer_name") in ("*weight_quantizer", "*input_quantizer")
    ]
    if out.name == "mixed":
        fp8 = {"cfg": {"num_bits": (4, 3), "axis": None}}
        rules += [fp8 | {"quantizer_name": f"blocks.0.*{x}_quantizer"} for x in ("weight", "input")]
    config["quant_cfg"] = [{"quantizer_name": "*", "enable": False}, *rules]
    mtq.quantize(pipeline.transformer, config, forward)
    export_hf_checkpoint(pipeline, export_dir=out)
