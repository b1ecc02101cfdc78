"""The baseline of a whole step: a bare PyTorch loop on stock diffusers."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

from videodit.core.batch import Batch
from videodit.core.device import Compute
from videodit.core.imports import quiet_import


def plain_step(
    model_config: dict[str, Any], batch: Batch, compute: Compute, recomputes: bool
) -> Callable[[], float]:
    """It has no data to load and nothing to log, and its optimizer is the same fused AdamW."""
    with quiet_import():
        from diffusers import WanTransformer3DModel

    warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")  # in its norms
    with compute.device:
        model = WanTransformer3DModel.from_config(model_config).train()
    if recomputes:
        model.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    clean, text = batch.latents["video"], batch.conditions["text"]

    def step() -> float:
        noise, sigma = torch.randn_like(clean), torch.rand(len(clean), device=clean.device)
        noisy = clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1))
        with torch.autocast(clean.device.type, torch.bfloat16, compute.dtype == torch.bfloat16):
            (velocity,) = model(noisy, 1000 * sigma, text, return_dict=False)
        loss = F.mse_loss(velocity.float(), noise - clean)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
