"""The time and peak memory of `videodit quantize` on Wan 1.3B at full size, with random weights.

    python -m studies.full_size_quantize FOLDER --effort quick data.frames=1

It saves a pipeline in the real layout in FOLDER, with a text encoder of one thin layer, and passes
the other arguments on. It needs 5 GB of disk.
"""

import argparse
import os
import string
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch


def save_pipeline(folder: Path) -> None:
    import diffusers
    import transformers

    torch.manual_seed(0)
    chunks = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.punctuation]
    text = transformers.UMT5Config(vocab_size=len(chunks), d_model=4096, d_ff=64, num_layers=1)
    sizes = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
    diffusers.WanPipeline(
        tokenizer=transformers.T5Tokenizer(vocab=[(each, -1.0) for each in chunks], extra_ids=0),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=diffusers.AutoencoderKLWan(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=diffusers.WanTransformer3DModel(**sizes).bfloat16(),
    ).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    source, out = options.folder / "dense", options.folder / "packed"
    if not source.exists():
        with ProcessPoolExecutor(1) as pool:  # so that its memory is given back
            pool.submit(save_pipeline, source).result()

    started = time.monotonic()
    command = [sys.executable, "-m", "videodit", "quantize", source, out, *options.arguments]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit(os.waitstatus_to_exitcode(status))
    minutes, busy = (time.monotonic() - started) / 60, (usage.ru_utime + usage.ru_stime) / 60
    print(
        f"{minutes:.1f} minutes, {busy:.1f} of CPU time, {usage.ru_maxrss / 2**20:.1f} GiB at most"
    )


if __name__ == "__main__":
    main()
