"""Building a diffusers model from a config dict, whose `_class_name` names its class.

diffusers is imported late, so that a config error does not wait for it.
"""

from typing import Any

import torch

from videodit.core.imports import quiet_import
from videodit.core.seeding import derive_seed


def build_on_meta(config: dict[str, Any]) -> Any:
    """Build a model whose parameters are on the meta device, as `Family.build` returns it.

    Its buffers are real, since no checkpoint holds those such as RoPE tables.
    """
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        return _from_config(config)


def build_random(config: dict[str, Any], seed: int, expert: str) -> Any:
    """Build a model on the CPU with diffusers' random weights, which the arguments alone decide."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights", expert))
        return _from_config(config)


def _from_config(config: dict[str, Any]) -> Any:
    with quiet_import():
        import diffusers

        model_class = getattr(diffusers, config["_class_name"])
    # The weights of a quantized folder are decoded as they are read.
    return model_class.from_config({k: v for k, v in config.items() if k != "quantization_config"})
