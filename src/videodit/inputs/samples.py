"""From a sample as it was read to what the model is given."""

from dataclasses import replace
from functools import cached_property

from videodit.config.specs import Config
from videodit.core.batch import Clip, Conditions, EncodedClip
from videodit.core.device import Compute
from videodit.core.seeding import Slot, derive_seed
from videodit.data.encoded import read_prompt
from videodit.data.source import ShardSource, Source
from videodit.inputs.noise import with_noise_conditions
from videodit.inputs.sources import PLAIN, RAW_KINDS, has_kind, task_encoding
from videodit.models.encoders import Encoders


class SampleEncoder:
    """Constructing it checks the files of the encoders that the sources need, and loads none."""

    def __init__(
        self,
        config: Config,
        compute: Compute,
        sources: list[Source],
        encoders: Encoders | None = None,
    ) -> None:
        """With no sources, it is for prompts. `encoders` are ones that may have loaded already."""
        self.encoders = encoders or Encoders(config.model, compute)
        self.truncated: set[str] = set()
        self._config, self._sources = config, sources
        self._is_plain = task_encoding(config) == PLAIN
        decodes = not sources or has_kind(sources, *RAW_KINDS)
        self._guides_by = config.method.guidance_prompt if config.task.guides_by_text else None
        prompts = ["" if config.data.caption_dropout else None, self._guides_by]
        embeds = any(prompt is not None and not self._stored_prompt(prompt) for prompt in prompts)
        needed = {
            "codec": decodes or config.validation.every,
            "sound": decodes or config.validation.every,
            "text": decodes or embeds,
            "image": decodes,
        }
        config.model.check_files(encoders=[name for name, need in needed.items() if need])
        self._overflows = config.model.caption_overflow() if decodes else None

    def encode(self, clip: Clip | EncodedClip, slot: Slot | None = None) -> EncodedClip:
        """Without a slot, whatever the task draws is the same each time for a sample."""
        slot = slot or Slot(derive_seed(clip.name), 0, 0)
        if isinstance(clip, EncodedClip):
            if not self._is_plain and clip.conditions.keys() <= {"text", "audio_text"}:
                clip = with_noise_conditions(clip, self._config, self.encoders.compute, slot)
            return self.encoders.ready(clip)
        if self._overflows and self._overflows(clip.caption):
            self.truncated.add(clip.name)
        latents, conditions = self._config.task.encode(clip, self.encoders, slot)
        conditions |= self.encoders.text.encode(clip.caption)
        return self.encoders.ready(
            EncodedClip(clip.name, clip.caption, clip.shape, latents, conditions)
        )

    def with_caption_dropout(self, clip: EncodedClip, slot: Slot) -> EncodedClip:
        if slot.uniform("caption dropout") >= self._config.data.caption_dropout:
            return clip
        return replace(clip, caption="", conditions=clip.conditions | self._no_caption)

    def embed(self, prompt: str) -> Conditions:
        """From an encoded source that has it, so that the text encoder need not load."""
        stored = self._stored_prompt(prompt)
        return self.encoders.ready_conditions(stored or self.encoders.text.encode(prompt))

    def negative_text(self) -> Conditions:
        """What guidance steers away from, if it does so by text."""
        settings = self._config.validation
        guided = settings.is_guided and self._config.task.guides_by_text
        return self.embed(settings.negative_prompt) if guided else {}

    @cached_property
    def method_negative(self) -> Conditions:
        """Likewise, for a method that guides one of its roles."""
        return {} if self._guides_by is None else self.embed(self._guides_by)

    def release(self, keep_codecs: bool) -> None:
        """For when every sample has been encoded. The few other prompts are cached first."""
        _ = self.method_negative, self._config.data.caption_dropout and self._no_caption
        for name in ("text", "image") if keep_codecs else ("text", "image", "codec", "sound"):
            self.encoders.release(name)

    @cached_property
    def _no_caption(self) -> Conditions:
        return self.embed("")

    def _stored_prompt(self, prompt: str) -> Conditions | None:
        for source in self._sources:
            for made in source.census.encodings:
                assert isinstance(source, ShardSource)
                if stored := read_prompt(source.shards[0], prompt, made["text"]):
                    return stored
        return None
