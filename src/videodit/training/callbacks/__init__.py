"""What happens around the steps. The two named here are the defaults of the `callbacks` group."""

from videodit.training.callbacks.export import DiffusersExport
from videodit.training.callbacks.logging import Progress

__all__ = ["DiffusersExport", "Progress"]
