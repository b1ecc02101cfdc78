"""LTX-2 and 2.3, on diffusers' `LTX2VideoTransformer3DModel`."""

from videodit.models.ltx2.family import LTX2

__all__ = ["LTX2"]
