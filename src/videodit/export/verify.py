"""Checking that an export reads back as the tensors that it should hold."""

from collections.abc import Iterable

from torch import Tensor, nn

from videodit.core.errors import RunError, UserError
from videodit.core.tensor_files import checksum


class Checksums:
    """The checksums of the tensors being written, so that no second copy of them is kept.

    With a `model`, which may be on the meta device, they must be exactly its parameters.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        named = model.named_parameters() if model else ()
        self._shapes = {name: tuple(parameter.shape) for name, parameter in named}
        self._expected: dict[str, tuple[tuple[int, ...], int]] = {}

    def expect(self, name: str, values: Tensor) -> None:
        self._expected[name] = checksum(values)

    def check(self, decoded: Iterable[tuple[str, Tensor]]) -> None:
        """Raise unless the tensors that were read back are the expected ones."""
        shapes = {n: shape for n, (shape, _) in self._expected.items() if not n.endswith("_amax")}
        if self._shapes and (odd := sorted(shapes.items() ^ self._shapes.items())):
            raise UserError(
                f"the weights and the model's config differ in {odd[0][0]}: check that they are "
                "complete, and that both come from one model"
            )
        found = {name: checksum(values) for name, values in decoded}
        names = sorted(found.keys() | self._expected.keys())
        if wrong := [name for name in names if found.get(name) != self._expected.get(name)]:
            raise RunError(
                f"{len(wrong)} of the export's tensors, such as {wrong[0]}, do not read back as "
                "the model's, so it was not kept: check the disk, or else report a bug"
            )
