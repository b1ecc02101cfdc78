"""The settings that decide which samples are read and how they are encoded."""

from dataclasses import dataclass

from videodit.data.spec import DataSpec
from videodit.models.family import Family
from videodit.tasks.task import Task


@dataclass(frozen=True)
class DataSettings:
    """The part of a run's config that the data code needs. `Config.data_settings` makes it."""

    data: DataSpec
    model: Family
    task: Task
    seed: int
    global_batch_size: int
    trains_on_prompts: bool
    """Whether the method can train on captions that have no video."""
    takes_teacher_samples: bool
    """Whether it needs videos, and its teacher can sample them for a source of prompts alone."""
    guidance_prompt: str | None
    """The text that the method steers away from, if it guides one of its models."""
    validates: bool
    """Whether validation will run, and so decode latents."""
    negative_prompt: str
    """The text that validation steers away from, if it `samples_with_guidance`."""
    samples_with_guidance: bool
    other_prompts: tuple[str, ...] = ()
    """The texts, beside each sample's own, that the method runs the model on."""
    given: frozenset[str] = frozenset()
    """The dotted keys that the user has set. Other keys give way to what the data needs."""
    ranks_on_host: int = 1

    @property
    def demo_clips(self) -> int:
        """How many of the demo's clips are the training data. Pretrained weights must ask."""
        asked = self.data.demo_clips
        return int(self.model.pretrained is None) if asked is None else asked

    @property
    def has_training_data(self) -> bool:
        return bool(self.data.train or self.data.synthetic or self.demo_clips)
