"""Image to video: the first frame is given, or the first and the last."""

from typing import ClassVar

import torch
from torch import Tensor

from videodit.core.batch import Clip, Conditions, Latents, Needs
from videodit.core.errors import Unusable
from videodit.models.encoders import Encoders
from videodit.models.family import Inputs
from videodit.tasks.task import Task, encode_target


class ImageToVideo(Task):
    """`task=i2v`: generate a video from its caption and its first frame.

    The model takes that frame as a clean prefix among its tokens, or as extra channels.
    """

    label: ClassVar[str] = "i2v"
    reads: ClassVar[Needs] = Needs(roles=("source",), motion=True)
    given: ClassVar[tuple[int, ...]] = (0,)
    """The frames that the model is given."""

    @classmethod
    def suits(cls, inputs: Inputs) -> bool:
        return inputs.frames is not None and inputs.images <= 1

    def encoding(self, inputs: Inputs) -> str:
        images = " and images" if inputs.images else ""
        return f"{super().encoding(inputs)}, as {inputs.frames}{images}"

    def condition(self, clip: Clip, encoders: Encoders) -> tuple[Latents, Conditions]:
        # The given pictures are the sample's source images, or else its own frames.
        given = [source[0] for source in clip.all_of("source")][: len(self.given)]
        if missing := self.given[len(given) :]:
            if clip.pixels is None:
                raise Unusable(f"task={self.label} needs a video, or an image for each given frame")
            given += [clip.pixels[frame] for frame in missing]
        pictures, video = torch.stack(given), encode_target(clip, encoders)
        if encoders.inputs.frames == "prefix":
            first = encoders.codec.encode(encoders.on_device(pictures))
            return {"video": video[:, :, 1:]}, {"prefix": first}
        # The channels are flags for the given frames, then the latents of a clip that is grey
        # elsewhere. That takes its own pass through the VAE: grey frames' latents are not zeros.
        shown, frames = encoders.on_device(pictures), clip.shape.frames
        grey, flags = shown.new_zeros(1, 3, frames, *shown.shape[3:]), shown.new_zeros(frames)
        grey[:, :, self.given], flags[list(self.given)] = shown, 1
        latents, each = encoders.codec.encode(grey), encoders.format.frames_per_latent
        # The first frame has a latent frame to itself, and so fills all of that one's flags.
        flags = torch.cat([flags[:1].repeat(each - 1), flags]).view(-1, each).T
        flags = flags[None, :, :, None, None].expand(1, -1, *latents.shape[2:])
        conditions = {"frames": torch.cat([flags, latents], 1)}
        if encoders.inputs.images:
            conditions["images"] = torch.stack([encoders.image.encode(p) for p in pictures], dim=1)
        return {"video": video}, conditions

    def video(self, latents: Latents, conditions: Conditions) -> Tensor:
        if "prefix" in conditions:
            return torch.cat([conditions["prefix"], latents["video"]], dim=2)
        return latents["video"]


class FirstLastFrameToVideo(ImageToVideo):
    """`task=flf2v`: generate a video from its caption, its first frame and its last."""

    label: ClassVar[str] = "flf2v"
    given: ClassVar[tuple[int, ...]] = (0, -1)

    @classmethod
    def suits(cls, inputs: Inputs) -> bool:
        return inputs.frames == "channels" and inputs.images != 1
