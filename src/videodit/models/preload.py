"""The slow imports that the families put off, for a process that will fork ranks."""

from videodit.core.imports import quiet_import

with quiet_import():
    import diffusers.models.transformers  # noqa: F401
