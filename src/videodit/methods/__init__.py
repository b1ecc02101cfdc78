"""Training objectives."""

from videodit.methods.flow import FlowMatching
from videodit.methods.method import Method

__all__ = ["FlowMatching", "Method"]
