"""The config's `trainer` section."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from videodit.core.spec import Pattern, Spec

_PRESETS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "auto": ((), ()),  # until a run has found what fits
    "full": ((), ()),
    "attention": (("attention",), ()),
    "matmul": (("matmul",), ()),
    "offload": ((), ("input",)),
}


class TrainerSpec(Spec):
    max_steps: PositiveInt
    epochs: PositiveFloat | None
    """The run's length in passes over the training data, in place of `max_steps`."""
    accelerator: Literal["auto", "cpu", "cuda"]
    devices: PositiveInt
    num_nodes: PositiveInt
    max_bad_steps: NonNegativeInt

    activation_checkpointing: Literal[
        "auto", "none", "full", "attention", "matmul", "offload", "custom"
    ]
    keep_activations: tuple[Pattern, ...] = ()
    offload_activations: tuple[Pattern, ...] = ()
    offload_weights: Literal["none", "blocks", "idle_expert"] = "none"

    compile: bool = False
    attention: Literal["auto", "flash", "cudnn", "efficient", "flash3", "math"] = "auto"
    deterministic: bool
    tf32: bool | None

    @property
    def kept(self) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
        """The activations that stay on the device, and on the host. None if all of them stay."""
        if self.activation_checkpointing == "custom":
            return self.keep_activations, self.offload_activations
        return _PRESETS.get(self.activation_checkpointing)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        lists = ("keep_activations", "offload_activations")
        self.only_under("activation_checkpointing", ["custom"], *lists)
        if self.activation_checkpointing == "custom" and not self.changed(*lists):
            raise ValueError(f"activation_checkpointing=custom needs {' or '.join(lists)}")
        if both := {*self.keep_activations} & {*self.offload_activations}:
            raise ValueError(f"{both.pop()} is in both {' and '.join(lists)}: choose one")
        if self.offload_weights == "blocks" and self.kept is None:
            raise ValueError(
                "offload_weights=blocks needs activation_checkpointing, or the backward pass would "
                "hold every block on the device: use full"
            )
        on_device, on_host = self.kept or ((), ())
        products = {*on_device} - {"input"}
        is_simple = not on_host and self.offload_weights != "blocks"
        if self.compile and (
            {*on_host} - {"input"}
            or (products and not (is_simple and products <= {"attention", "matmul"}))
        ):
            raise ValueError(
                "a compiled block can keep `attention` and `matmul` on the device, or else have "
                "its input and weights offloaded: choose one of those, or remove trainer.compile"
            )
        return self
