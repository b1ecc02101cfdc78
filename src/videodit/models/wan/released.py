"""The configs of Wan's own models, so that checking a run's settings needs no download."""

from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]

# fmt: off
VAE_21: Config = {
    "z_dim": 16,
    "latents_mean": [
        -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715,
        0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
    ],
    "latents_std": [
        2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652,
        1.5579, 1.6382, 1.1253, 2.8251, 1.916,
    ],
}
VAE_22: Config = {
    "z_dim": 48, "base_dim": 160, "decoder_base_dim": 256, "is_residual": True, "patch_size": 2,
    "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16,
    "latents_mean": [
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542,
        0.2813, 0.0891, 0.157, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665,
        -0.2108, -0.2158, 0.2502, -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799,
        -0.123, -0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.052, 0.3748, 0.0152, 0.1957,
        0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ],
    "latents_std": [
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.499, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894,
        1.0901, 0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146,
        0.8986, 0.5659, 0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709,
        0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.06, 0.3943, 0.5537,
        0.5444, 0.4089, 0.7468, 0.7744,
    ],
}
PARAMETERS = {
    "vae": 126_892_531, "vae_22": 704_688_668,
    "text_encoder": 5_680_910_336, "image_encoder": 630_766_080,
}
# fmt: on

PLAIN, VACE = "WanTransformer3DModel", "WanVACETransformer3DModel"
DEFAULTS: Config = {
    "_class_name": PLAIN,
    "patch_size": [1, 2, 2],
    "attention_head_dim": 128,
    "in_channels": 16,
    "out_channels": 16,
    "text_dim": 4096,
    "freq_dim": 256,
    "rope_max_seq_len": 1024,
}
T2V_BOUNDARY, I2V_BOUNDARY = 0.875, 0.9


@dataclass(frozen=True)
class Release:
    """One of Wan's own models: its transformer's config, and its boundary if it has two experts."""

    transformer: Config
    boundary: float | None = None

    @property
    def vae(self) -> Config:
        return VAE_22 if self.transformer["out_channels"] == VAE_22["z_dim"] else VAE_21


def _size(heads: int, layers: int, ffn: int) -> Config:
    return DEFAULTS | {"num_attention_heads": heads, "num_layers": layers, "ffn_dim": ffn}


def _vace(size: Config, every: int) -> Config:
    layers = list(range(0, size["num_layers"], every))
    return size | {"_class_name": VACE, "vace_in_channels": 96, "vace_layers": layers}


_SMALL, _LARGE = _size(12, 30, 8960), _size(40, 40, 13824)
_I2V = _LARGE | {"in_channels": 36}
_CLIP = _I2V | {"image_dim": 1280, "added_kv_proj_dim": 5120}
_RELEASES = {
    "wan2.1-t2v-1.3b": Release(_SMALL),
    "wan2.1-t2v-14b": Release(_LARGE),
    "wan2.1-i2v-14b-480p": Release(_CLIP),
    "wan2.1-i2v-14b-720p": Release(_CLIP),
    "wan2.1-flf2v-14b-720p": Release(_CLIP | {"pos_embed_seq_len": 514}),
    "wan2.1-vace-1.3b": Release(_vace(_SMALL, every=2)),
    "wan2.1-vace-14b": Release(_vace(_LARGE, every=5)),
    "wan2.2-t2v-a14b": Release(_LARGE, T2V_BOUNDARY),
    "wan2.2-i2v-a14b": Release(_I2V, I2V_BOUNDARY),
    "wan2.2-ti2v-5b": Release(_size(24, 30, 14336) | {"in_channels": 48, "out_channels": 48}),
}


def release_of(hub_id: str) -> Release | None:
    """Return the release with this Hub id, in diffusers' layout or Wan's own, or None."""
    owner, _, name = hub_id.lower().partition("/")
    return _RELEASES.get(name.removesuffix("-diffusers")) if owner == "wan-ai" else None
