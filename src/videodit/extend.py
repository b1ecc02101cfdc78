"""The names for writing your own family, task, number format or method.

They keep working in later releases, wherever their definitions move. `docs/extending.md` is the
guide, and `examples/hunyuan` is a whole family that imports nothing else from videodit.
"""

from videodit.core.batch import Batch, Clip, Conditions, Latents, Needs, Sound
from videodit.core.device import Compute
from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape, Geometry, LatentFormat, SoundFormat, TextTensor
from videodit.methods.method import Loss, Method, Role
from videodit.models.attention import attention
from videodit.models.building import build_on_meta, build_random, with_clean_frames
from videodit.models.denoiser import Denoiser
from videodit.models.encoders import Encoders
from videodit.models.family import (
    Codec,
    Family,
    ImageEncoder,
    Inputs,
    SoundCodec,
    TextEncoder,
    Weights,
)
from videodit.models.nano import CosineCodec, HashedText, Thumbnail
from videodit.models.parts import Part, SavedPart
from videodit.models.pipelines import BasePipeline, PipelineFamily
from videodit.models.repository import Repository
from videodit.models.splitting import (
    attended_by_split_tokens,
    check_sizes,
    on_split_tokens,
    split_feed_forward,
    split_weights,
)
from videodit.parallel.context import TokenSplit
from videodit.parallel.mesh import Mesh, MeshShape
from videodit.parallel.tensor import rms_norm
from videodit.quant.linear import Gemm, Rounding, Spread, project
from videodit.quant.nvfp4_qat import NVFP4Gemm
from videodit.quant.products import RowwiseGemm, Scaled, ThreeGemms, straight_through
from videodit.quant.recipe import Anatomy, LinearRecipe, Recipe
from videodit.quant.storage import PackedWeight, Storage
from videodit.tasks.task import Problem, Task, encode_target

__all__ = [
    "Anatomy",
    "BasePipeline",
    "Batch",
    "Clip",
    "ClipShape",
    "Codec",
    "Compute",
    "Conditions",
    "CosineCodec",
    "Denoiser",
    "Encoders",
    "Family",
    "Gemm",
    "Geometry",
    "HashedText",
    "ImageEncoder",
    "Inputs",
    "LatentFormat",
    "Latents",
    "LinearRecipe",
    "Loss",
    "Mesh",
    "MeshShape",
    "Method",
    "NVFP4Gemm",
    "Needs",
    "PackedWeight",
    "Part",
    "PipelineFamily",
    "Problem",
    "Recipe",
    "Repository",
    "Role",
    "Rounding",
    "RowwiseGemm",
    "SavedPart",
    "Scaled",
    "Slot",
    "Sound",
    "SoundCodec",
    "SoundFormat",
    "Spread",
    "Storage",
    "Task",
    "TextEncoder",
    "TextTensor",
    "ThreeGemms",
    "Thumbnail",
    "TokenSplit",
    "Weights",
    "attended_by_split_tokens",
    "attention",
    "build_on_meta",
    "build_random",
    "check_sizes",
    "encode_target",
    "on_split_tokens",
    "project",
    "rms_norm",
    "split_feed_forward",
    "split_weights",
    "straight_through",
    "with_clean_frames",
]
