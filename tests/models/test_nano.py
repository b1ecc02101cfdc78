import io

import pytest
import torch

from tests.support.videos import footage
from videodit.core.batch import to_model_range, to_pixels
from videodit.core.shapes import ClipShape
from videodit.media.read import read_clip
from videodit.media.similarity import ms_ssim
from videodit.models.nano import CHANNELS, CosineCodec, HashedText


def test_the_codec_has_wans_strides_and_is_causal():
    video = torch.rand(2, 3, 9, 32, 48) * 2 - 1
    latents = CosineCodec().encode(video)
    assert latents.shape == (2, CHANNELS, 3, 4, 6)
    torch.testing.assert_close(CosineCodec().encode(video[:, :, :1]), latents[:, :, :1])


def test_decoding_loses_nothing_that_the_latents_hold():
    codec, latents = CosineCodec(), 0.1 * torch.randn(1, CHANNELS, 3, 4, 6)
    torch.testing.assert_close(codec.encode(codec.decode(latents)), latents, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["bigbuckbunny.mp4", "carphone_pristine.mp4"])
def test_real_footage_survives_the_codec_with_latents_of_about_unit_size(name):
    codec, clip = (
        CosineCodec(),
        read_clip(io.BytesIO(footage(name).read_bytes()), ClipShape(9, 176, 176, 16)),
    )
    latents = codec.encode(to_model_range(clip))
    assert 0.5 < latents.std() < 2
    assert ms_ssim(to_pixels(codec.decode(latents)), clip) > 0.95


def test_different_captions_get_different_embeddings_however_long():
    encode, long = HashedText(torch.device("cpu")).encode, "word " * 40
    assert torch.equal(encode("A bike.")["text"], encode("a bike")["text"])
    assert not torch.equal(encode(long + "cat")["text"], encode(long + "dog")["text"])
