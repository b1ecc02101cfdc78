"""What families share in building and calling a diffusers transformer.

diffusers is imported late, so that a config error does not wait for it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from videodit.core.batch import Conditions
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


def with_clean_frames(
    video: Tensor, sigma: Tensor, conditions: Conditions, patch: int = 1
) -> tuple[Tensor, Tensor]:
    """Put any `prefix` before the video, and give each clean frame a sigma of 0.

    The sigma returned is still [B] if no frame is clean, and otherwise [B, tokens]. `patch` is the
    number of latents along each side of a token.
    """
    if not conditions.keys() & {"prefix", "given"}:
        return video, sigma
    by_frame = sigma[:, None].expand(-1, video.shape[2])
    if "given" in conditions:
        by_frame = by_frame * ~conditions["given"]
    if (prefix := conditions.get("prefix")) is not None:
        video, by_frame = torch.cat([prefix, video], dim=2), F.pad(by_frame, (prefix.shape[2], 0))
    per_frame = video.shape[3] // patch * (video.shape[4] // patch)
    return video, by_frame.repeat_interleave(per_frame, dim=1)


def two_timesteps(by_token: Tensor) -> Tensor:
    """Return the clean and the noisy timestep of each sample, [B * 2], given [B, tokens]."""
    return F.pad(by_token.amax(1, keepdim=True), (1, 0)).flatten()


def for_each_token(embedded: Tensor, by_token: Tensor) -> Tensor:
    """Spread the embeddings of `two_timesteps` over the tokens, as [B, tokens, width]."""
    clean, noisy = embedded.reshape(len(by_token), 2, -1).chunk(2, dim=1)
    return torch.where(by_token[..., None] > 0, noisy, clean)


@contextmanager
def wrapping(modules: Iterable[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have each module call `wrapper(forward, ...)` in place of its forward, inside the context."""
    with ExitStack() as stack:
        for module in modules:
            vars(module)["forward"] = partial(wrapper, module.forward)
            stack.callback(vars(module).pop, "forward")
        yield
