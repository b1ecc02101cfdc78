"""The export at the end of a run."""

from videodit.core.storage import atomic
from videodit.export.diffusers import write_model
from videodit.training.callbacks.base import RunCallback
from videodit.training.module import VideoModule
from videodit.training.record import EXPORT_FORMAT
from videodit.training.run_folder import EXPORT_RECORD


class DiffusersExport(RunCallback):
    """The student's fp32 master weights, which load as an ordinary diffusers model."""

    def after_training(self, module: VideoModule) -> None:
        with atomic(module.launch.folder.export) as folder:
            for expert, model in module.student.named_children():
                write_model(folder / expert, model, module.plan.gather(model))
            module.record().save(folder / EXPORT_RECORD, EXPORT_FORMAT)
