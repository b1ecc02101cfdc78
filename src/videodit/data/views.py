"""Augmentation: each sample's crop, flip and time window."""

from dataclasses import dataclass
from typing import Literal

from videodit.core.seeding import Slot
from videodit.media.frames import View

Crop = Literal["center", "random"]
Window = Literal["start", "center", "random", "all"]


@dataclass(frozen=True)
class Views:
    """The settings `data.crop`, `data.window` and `data.flip`, from which a `View` is drawn."""

    crop: Crop = "center"
    window: Window = "start"
    flip: bool = False

    @property
    def is_random(self) -> bool:
        return self.flip or "random" in (self.crop, self.window)

    @property
    def fixed(self) -> View:
        """The view that validation takes, and training too if nothing is random."""
        return View(start=0.5 if self.window == "center" else 0.0)

    def draw(self, slot: Slot) -> View:
        """Return the view of the sample in this slot."""
        fixed = self.fixed
        return View(
            across=slot.uniform("crop across") if self.crop == "random" else fixed.across,
            down=slot.uniform("crop down") if self.crop == "random" else fixed.down,
            start=slot.uniform("window") if self.window == "random" else fixed.start,
            flip=self.flip and slot.uniform("flip") < 0.5,
        )
