"""A vision-language model that is shown some frames, and answers a question about them."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from videodit.core.device import Compute
from videodit.core.errors import first_line
from videodit.core.imports import quiet_import
from videodit.models.parts import SavedPart
from videodit.models.repository import Repository

DEFAULT = "Qwen/Qwen3-VL-2B-Instruct"
DEFAULT_BYTES = 5 * 10**9
"""The GPU memory that the default model takes: 2.1 billion weights in bf16, and one pass."""
FRAMES, SIDE = 6, 512
"""How many frames of a video a model sees, and the most pixels on their longer side."""
_LONGEST_ANSWER = 160


def frame_numbers(count: int) -> list[int]:
    """Return the frames to show of so many: the middle one of each of `FRAMES` equal parts."""
    return sorted({(2 * part + 1) * count // (2 * FRAMES) for part in range(FRAMES)})


def shown_size(height: int, width: int) -> tuple[int, int]:
    scale = min(1, SIDE / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def frames_to_show(pixels: Tensor) -> Tensor:
    """Choose and shrink the frames of a video. Both are [T, H, W, 3], uint8."""
    chosen = pixels[frame_numbers(len(pixels))].permute(0, 3, 1, 2)
    size = shown_size(*pixels.shape[1:3])
    return F.interpolate(chosen, size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)


class Fetched(NamedTuple):
    """A model whose files are on disk, and whose weights are not loaded yet."""

    part: SavedPart
    model_class: Any
    processor: Any


def fetch(key: str, location: str) -> Fetched:
    """Download a model if need be, and check it. `key` is the setting that named it."""
    part = SavedPart(repository := Repository(key, location), "")
    model_class = _model_class(part)
    repository.files("", "*.[jt]*")  # the tokenizer's .txt, and the chat's .jinja
    return Fetched(part, model_class, _processor(part, model_class.config_class))


class VisionLanguageModel:
    """A chat model of transformers' that takes several pictures, such as Qwen3-VL or SmolVLM2."""

    def __init__(self, fetched: Fetched, compute: Compute) -> None:
        part, model_class, self._processor = fetched
        self._model = part.load(model_class, compute.dtype, compute.device)

    @torch.no_grad()
    def chance_of_yes(self, frames: Tensor, question: str) -> float:
        """Return the probability that the answer begins with yes, and not with no."""
        logits = self._model(**self._inputs(frames, question), logits_to_keep=1).logits[0, -1]
        encode, chances = self._processor.tokenizer.encode, []
        for word in ("yes", "no"):
            spellings = (space + w for space in ("", " ") for w in (word, word.title()))
            tokens = {encode(each, add_special_tokens=False)[0] for each in spellings}
            chances.append(logits[sorted(tokens)].float().logsumexp(0))
        return float(torch.sigmoid(chances[0] - chances[1]))

    @torch.no_grad()
    def answer(self, frames: Tensor, question: str) -> str:
        inputs = self._inputs(frames, question)
        tokens = self._model.generate(**inputs, max_new_tokens=_LONGEST_ANSWER, do_sample=False)
        new = tokens[0, inputs["input_ids"].shape[1] :]
        return self._processor.tokenizer.decode(new, skip_special_tokens=True)

    def _inputs(self, frames: Tensor, question: str) -> Any:
        processor, model = self._processor, self._model
        for token in processor.tokenizer.get_added_vocab():  # a user's prompt stays text
            question = question.replace(token, " ") if token.startswith("<") else question
        content = [*({"type": "image"} for _ in frames), {"type": "text", "text": question}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        pictures = [Image.fromarray(frame.contiguous().numpy()) for frame in frames]
        inputs = processor(text=[text], images=[pictures], return_tensors="pt")
        return inputs.to(model.device, model.dtype)


def _model_class(part: SavedPart) -> Any:
    with quiet_import():
        import transformers
        from transformers.models.auto.modeling_auto import (
            MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as NAMES,
        )

        if name := NAMES.get(part.config().get("model_type")):
            return getattr(transformers, name)
    raise part.repository.error(f"is not a vision-language model: give one such as {DEFAULT}")


def _processor(part: SavedPart, config_class: type) -> Any:
    """Load the model's processor without its part for videos, which would need torchvision."""
    from transformers import PROCESSOR_MAPPING

    try:
        own: Any = PROCESSOR_MAPPING[config_class]
        # Both methods would trip over the stand-in.
        methods = dict.fromkeys(["check_argument_for_proper_class", "__repr__"], lambda *_: "")
        lenient: Any = type(own.__name__, (own,), methods)
        videos = (name for name in own.get_attributes() if name.startswith("video"))
        stand_in = dict.fromkeys(videos, SimpleNamespace(num_frames=None, fps=None))
        with quiet_import():
            processor = lenient.from_pretrained(
                part.files()[0].parent, trust_remote_code=False, **stand_in
            )
    except (ImportError, KeyError, OSError, ValueError) as error:
        raise part.repository.error(f"cannot be loaded: {first_line(error)}") from None
    processor.image_processor.do_image_splitting = False  # into tiles, at many times the cost
    return processor
