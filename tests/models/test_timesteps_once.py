"""With clean frames a sample has two timesteps, and each is embedded once."""

from contextlib import nullcontext

import pytest
import torch

import videodit
from tests.support.models import denoiser


@pytest.mark.parametrize("family", ["wan", "ltx2"])
def test_velocity_and_gradients_are_those_of_embedding_every_token(
    family, tiny_wan, tiny_ltx2, monkeypatch
):
    settings = [f"model={family}", "data=synthetic", f"model.pretrained={tiny_wan}"]
    embedder, caller = "condition_embedder.time_proj", "wan.family"
    if family == "ltx2":
        settings[2:] = [f"model.pretrained={tiny_ltx2('2.0')}", "model.audio=false"]
        embedder, caller = "time_embed.linear", "ltx2.forward"
    model, form = denoiser(*settings), videodit.compose(settings).model.geometry().latents
    layer, rows = model.get_submodule(f"transformer.{embedder}"), []
    layer.register_forward_pre_hook(lambda _, given: rows.append(given[0].shape[:-1].numel()))
    video = torch.randn(2, form.channels, 3, 4, 4)
    conditions = {tensor.name: torch.randn(2, *tensor.shape) for tensor in form.text_tensors}
    conditions |= {"fps": torch.full((2,), 16.0)}
    conditions["given"] = torch.tensor([[True, False, False], [False, False, False]])

    def run():
        found = model("transformer", {"video": video}, torch.tensor([0.9, 0.2]), conditions)
        return found, torch.autograd.grad(found["video"].square().sum(), layer.weight)

    once = run()
    monkeypatch.setattr(f"videodit.models.{caller}.wrapping", lambda *_: nullcontext())
    torch.testing.assert_close(once, run(), atol=1e-4, rtol=1e-4)
    assert rows[0] == 4 and rows[1] >= 24
