"""How much of rounding's error under guidance goes when the two passes are rounded as a pair.

    python -m studies.paired_rounding t5
    python -m studies.paired_rounding RUN --prompts prompts.txt --negative-prompt "a blur"

`t5` is T5-small's pretrained decoder. Both passes have the same tokens, and cross-attention reads
the text that precedes them or an unrelated one. Its error is that of the guided hidden state, over
its squared size. A RUN's error is that of its samples' pixels, against the dense sample of the same
noise. Weights are rounded to nearest, so `weights only` is the part that pairing cannot remove.
"""

import argparse
import copy
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

import videodit
from videodit import quant
from videodit.core.console import print_table

FORMATS = {"NVFP4": "nvfp4_qat", "FP8": "fp8", "INT8": "int8_qat"}
T5, SAMPLES, TOKENS = "google-t5/t5-small", 16, 32
Errors = dict[tuple[str, bool], float]
"""The squared error by format, and by whether it pairs."""


@torch.no_grad()
def decoder_errors(model: Any, text: Tensor, guidance: float, seed: int) -> Errors:
    """Return the errors of a T5's decoder, on stretches of the token ids in `text`."""
    rows = text[: len(text) // (2 * TOKENS) * 2 * TOKENS].view(-1, 2 * TOKENS)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
    other, *own = model.encoder(rows[: SAMPLES + 1, :TOKENS]).last_hidden_state
    conditions = torch.stack([*own, *[other] * SAMPLES])
    tokens = rows[1 : SAMPLES + 1, TOKENS:].repeat(2, 1)

    def guided(decoder: Any) -> Tensor:
        found = decoder(tokens, encoder_hidden_states=conditions, use_cache=False)
        positive, negative = found.last_hidden_state.chunk(2)
        return negative.lerp(positive, guidance)

    wanted, errors = guided(model.decoder), {}

    def error(decoder: Any) -> float:
        return float((guided(decoder) - wanted).square().sum() / wanted.square().sum())

    for name, recipe in FORMATS.items():
        quant.prepare(decoder := copy.deepcopy(model.decoder), recipe)
        for paired in (False, True):
            with quant.paired(decoder) if paired else nullcontext():
                errors[name, paired] = error(decoder)
    quant.prepare(decoder := copy.deepcopy(model.decoder), "nvfp4_qat", weight_only=True)
    return errors | dict.fromkeys([("weights only", p) for p in (False, True)], error(decoder))


def video_errors(run: str, prompts: Sequence[str], **settings: Any) -> Errors:
    """Return the errors of a dense model's samples. `settings` are those of `Model.sample`."""

    def pixels(*overrides: str, paired: bool = False) -> Tensor:
        videos = videodit.load(run, overrides).sample_each(prompts, paired=paired, **settings)
        return torch.stack([video.pixels for video in videos]) / 255

    wanted, errors = pixels(), {}
    for name, recipe in FORMATS.items():
        for paired in (False, True):
            found = pixels(f"precision={recipe}", "precision.start=0", paired=paired)
            errors[name, paired] = float((found - wanted).square().mean())
    found = pixels("precision=nvfp4_qat", "precision.start=0", "precision.weight_only=true")
    floor = float((found - wanted).square().mean())
    return errors | dict.fromkeys([("weights only", p) for p in (False, True)], floor)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("subject", help="t5, or a dense model")
    parser.add_argument("--prompts", type=Path, help="one on each line")
    parser.add_argument("--negative-prompt", default="")
    parser.add_argument("--guidance", type=float, default=4)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of text or noise")
    options = parser.parse_args(arguments)
    if (options.subject == "t5") == bool(options.prompts):
        parser.error("give --prompts with a model of your own, and none with t5")
    if options.subject == "t5":
        from transformers import AutoTokenizer, T5Model

        words = " ".join(" ".join(topics.values()).split())  # Python's own manual
        text = AutoTokenizer.from_pretrained(T5)(words, return_tensors="pt").input_ids[0]
        model = T5Model.from_pretrained(T5).eval()
        results = [decoder_errors(model, text, options.guidance, seed) for seed in options.seeds]
    else:
        prompts = options.prompts.read_text(encoding="utf-8").splitlines()
        settings = {"guidance": options.guidance, "negative_prompt": options.negative_prompt}
        results = [
            video_errors(options.subject, prompts, seed=n, **settings) for n in options.seeds
        ]

    def spread(values: list[float], style: str) -> str:
        return f"{fmean(values):{style}}" + (f" ± {stdev(values):{style}}" if values[1:] else "")

    rows = []
    for name in [*FORMATS, "weights only"]:
        apart, paired = ([found[name, each] for found in results] for each in (False, True))
        gains = [1 - mine / theirs for mine, theirs in zip(paired, apart, strict=True)]
        rows.append([name, spread(apart, ".3g"), spread(paired, ".3g"), spread(gains, ".0%")])
    title = f"{options.subject} at guidance {options.guidance:g}"
    print_table(title, ["", "passes apart", "paired", "error removed"], rows)


if __name__ == "__main__":
    main()
