"""Write `tests/fixtures/format-N-project`: small runs in the format of the imported videodit.

Run `python tools/write_fixture.py` once for a release that has a new format, and add the digest
that it prints to `tests/fixtures/released/expected.json`. Each run is left at step 2 of 4, in its
default folder, beside what an unbroken run logged and exported.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

import av
import numpy as np

import videodit
from videodit.cli.main import main
from videodit.runs.record import FORMAT

PROJECT = Path("/tmp/project")
"""Records hold absolute paths, so the runs are made where those say nothing of this machine."""
SHORT = (
    "data.height=32 data.width=32 trainer.max_steps=4 checkpoint.every=2 log.every=1 "
    "validation.every=0 validation.steps=1 optim.warmup_steps=1 optim.lr=0.01 "
    "trainer.accelerator=cpu precision.compute_dtype=fp32 model.layers=1 model.heads=1"
)
WAN = f"{SHORT} data.frames=5 model.head_dim=16 model.ffn_dim=16"
WITH_STATE = (
    "validation.every=2 validation.loss_clips=1 validation.timesteps=[500] "
    "+callbacks.stop={_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val/loss}"
)
"""A callback whose state is saved, which it was not in format 4."""
RUNS = {
    "sharded": f"{WAN} data=synthetic data.global_batch_size=2 precision=int8_qat "
    "precision.start=0",
    "lora": f"{WAN} data.train=clips adapter=lora adapter.rank=2",
    "qat": f"{WAN} data=synthetic precision=nvfp4_qat precision.start=0 "
    + (WITH_STATE if FORMAT > 4 else ""),
    "ltx2": f"{SHORT} model=ltx2 data=synthetic data.frames=9 model.head_dim=16 "
    "model.audio_head_dim=16 adapter=lora adapter.rank=2 checkpoint.optimizer=false",
}
EXPORTS = {
    "lora": {"lora": "lora"},
    "qat": {"packed": "nvfp4", "comfyui.safetensors": "comfyui", "dense": "diffusers"},
}


def write_clips(folder: Path) -> None:
    folder.mkdir()
    for number in range(3):
        tiles = np.random.default_rng(number).integers(0, 255, (2, 2, 3), dtype=np.uint8)
        picture = tiles.repeat(16, 0).repeat(16, 1)
        with av.open(str(folder / f"clip{number}.mp4"), "w") as out:
            stream = out.add_stream("libx264", rate=16)
            stream.width, stream.height, stream.pix_fmt = 32, 32, "yuv420p"
            for shift in range(6):
                frame = av.VideoFrame.from_ndarray(np.roll(picture, shift, 1), format="rgb24")
                out.mux(stream.encode(frame))
            out.mux(stream.encode())
        (folder / f"clip{number}.txt").write_text(f"clip number {number}")


def write_run(name: str, overrides: list[str]) -> dict[str, Any]:
    """Train one run, cut it back to step 2, and return what the tests expect of it."""
    ranks = ["strategy=fsdp", "trainer.devices=2"] if name == "sharded" else []
    run = Path(videodit.train(videodit.compose(overrides + ranks)).dir).relative_to(PROJECT)
    saved = run / "checkpoints/step-000002"
    for out, layout in EXPORTS.get(name, {}).items():
        assert main(["export", str(saved), out, "--format", layout]) == 0
    losses = [row["train/loss"] for row in videodit.history(run) if "train/loss" in row]
    unwanted = ["videos", "*/*step-000004*", "export*", "records/*-000004.json", "*.html", ".*"]
    for path in (path for pattern in unwanted for path in list(run.glob(pattern))):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    models = [out for out, layout in EXPORTS.get(name, {}).items() if layout != "lora"]
    sources = [str(run), *models, *map(str, run.glob("adapters/step-*"))]
    pixels = {source: videodit.load(source).sample("a clip").pixels.float() for source in sources}
    spreads = {source: each.std().item() for source, each in pixels.items()}
    return {"overrides": overrides, "dir": str(run), "losses": losses, "spreads": spreads}


if __name__ == "__main__":
    fixture = Path(__file__).resolve().parents[1] / f"tests/fixtures/format-{FORMAT}-project"
    PROJECT.mkdir()
    try:
        os.chdir(PROJECT)
        write_clips(Path("clips"))
        expected = {name: write_run(name, command.split()) for name, command in RUNS.items()}
        Path("expected.json").write_text(json.dumps(expected, indent=1))
        shutil.copytree(PROJECT, fixture)
    finally:
        shutil.rmtree(PROJECT)
    files = sorted(path for path in fixture.rglob("*") if path.is_file())
    print(fixture.name, hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest())
