"""Where metrics and videos go, beside the run folder."""

from videodit.tracking.logger import Local, Logger
from videodit.tracking.tensorboard import TensorBoard
from videodit.tracking.wandb import Wandb

__all__ = ["Local", "Logger", "TensorBoard", "Wandb"]
