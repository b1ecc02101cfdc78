"""Cropping, flipping and choosing the time window."""

from dataclasses import dataclass
from typing import Literal

from videodit.core.seeding import Slot
from videodit.media.frames import View

Crop = Literal["center", "random"]
Window = Literal["start", "center", "random"]


@dataclass(frozen=True)
class Views:
    crop: Crop = "center"
    window: Window = "start"
    flip: bool = False

    @property
    def is_random(self) -> bool:
        return self.flip or "random" in (self.crop, self.window)

    @property
    def fixed(self) -> View:
        """What validation sees, and what training does if nothing is random."""
        return View(start=0.5 if self.window == "center" else 0.0)

    def draw(self, slot: Slot) -> View:
        fixed = self.fixed
        return View(
            across=slot.uniform("crop across") if self.crop == "random" else fixed.across,
            down=slot.uniform("crop down") if self.crop == "random" else fixed.down,
            start=slot.uniform("window") if self.window == "random" else fixed.start,
            flip=self.flip and slot.uniform("flip") < 0.5,
        )
