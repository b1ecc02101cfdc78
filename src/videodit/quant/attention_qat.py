"""Quantization-aware training of self-attention, alone or together with the linears."""

import re
from dataclasses import replace
from typing import ClassVar, Self

import torch
from pydantic import model_validator
from torch import nn

from videodit.core.errors import UserError
from videodit.quant.attention import AttentionChoice, FP4Attention, Operands, select_attention
from videodit.quant.nvfp4_qat import NVFP4QAT
from videodit.quant.prepared import Prepared
from videodit.quant.recipe import Anatomy, Recipe


class AttentionQAT(Recipe):
    """The precision `attn_qat`: NVFP4 operands in self-attention, with dense linears."""

    label: ClassVar[str] = "attn_qat"
    changes_attention: ClassVar[bool] = True

    attention: Operands = "qkpv"
    attention_kernel: AttentionChoice = "auto"

    @model_validator(mode="after")
    def _kernel_has_an_effect(self) -> Self:
        if self.attention == "qk" and self.attention_kernel != "auto":
            raise ValueError("attention=qk runs on SDPA: remove attention_kernel")
        return self

    def prepare(self, model: nn.Module, anatomy: Anatomy) -> Prepared:
        if anatomy.attention is None:
            raise UserError("this model names no attention to quantize: use quant.fp4_attention")
        cores = {}
        for name, module in model.named_modules():
            if re.search(anatomy.attention, name):
                cores[name] = vars(module)["core"] = FP4Attention(
                    self.attention, self.attention_kernel
                )
        return Prepared(attention=cores)

    def describe(self, device: torch.device) -> str:
        if self.attention == "qk":
            return "NVFP4 Q and K in self-attention, kernel: SDPA"
        kernel = select_attention(device, self.attention_kernel).name
        return f"NVFP4 Q, K, P and V in self-attention, kernel: {kernel}"


class NVFP4AttentionQAT(NVFP4QAT, AttentionQAT):
    """The precision `nvfp4_attn_qat`: NVFP4 in both the linears and self-attention."""

    label: ClassVar[str] = "nvfp4_attn_qat"

    def prepare(self, model: nn.Module, anatomy: Anatomy) -> Prepared:
        attention = AttentionQAT.prepare(self, model, anatomy).attention
        return replace(NVFP4QAT.prepare(self, model, anatomy), attention=attention)

    def describe(self, device: torch.device) -> str:
        return f"{NVFP4QAT.describe(self, device)}; {AttentionQAT.describe(self, device)}"
