"""`data.trigger` and `data.default_caption`: what a sample's caption becomes."""

import re
from dataclasses import dataclass

PLACEHOLDER = "[trigger]"


@dataclass(frozen=True)
class Captions:
    """The rule that turns a stored caption into the one that the model is given."""

    trigger: str | None = None
    default: str | None = None

    def __bool__(self) -> bool:
        """Whether it changes captions, and so gives one to a sample that has none."""
        return bool(self.trigger or self.default)

    def of(self, caption: str, is_preview: bool = False) -> str:
        """Return the caption, led by the trigger unless it has that already.

        A preview's prompt gets the trigger only where it has the placeholder, so that some prompts
        can show what the model does without it.
        """
        caption = caption or self.default or ""
        if not self.trigger:
            return caption
        caption = caption.replace(PLACEHOLDER, self.trigger)
        has_it = re.search(rf"(?<!\w){re.escape(self.trigger)}(?!\w)", caption)
        if caption and (is_preview or has_it):
            return caption
        return f"{self.trigger}, {caption}" if caption else self.trigger

    def __str__(self) -> str:
        given = {"data.trigger": self.trigger, "data.default_caption": self.default}
        said = [f"{key}={value!r}" for key, value in given.items() if value]
        return " and ".join(said) or "no trigger or default caption"
