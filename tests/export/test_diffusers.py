import torch
from diffusers import WanTransformer3DModel

from videodit.export.diffusers import config_of, write_model


def test_diffusers_loads_a_model_that_was_split_into_shards(tiny_wan, tmp_path):
    model = WanTransformer3DModel.from_pretrained(tiny_wan / "transformer")
    write_model(tmp_path / "out", config_of(model), model.state_dict().items(), shard_bytes=60_000)
    assert len(list((tmp_path / "out").glob("diffusion_pytorch_model-*-of-*.safetensors"))) > 2
    loaded = WanTransformer3DModel.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
