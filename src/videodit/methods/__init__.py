"""Training objectives."""

from videodit.methods.dmd2 import DMD2
from videodit.methods.flow import FlowMatching
from videodit.methods.method import Method

__all__ = ["DMD2", "FlowMatching", "Method"]
