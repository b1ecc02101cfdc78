"""Moving a dense model's LoRA into the channels of a calibrated one.

Calibration rewrites layers exactly, so that their inputs round better. A layer then takes
`((x - input_mean) / input_scale)[..., input_order]` for the dense model's `x`, and gives
`(y / output_scale)[..., output_order]` for its `y`. A change to its weight must do the same.
"""

from collections.abc import Mapping

from torch import Tensor

from videodit.lora.files import Change


def folded(changes: Mapping[str, Change], folds: Mapping[str, Tensor]) -> dict[str, Change]:
    """Return the changes that do to a model with these folds what `changes` do to the dense one."""
    changes = dict(changes)
    # What a weight's change made of the mean, which its input no longer has, goes to the bias.
    for name, change in list(changes.items()):
        layer, _, leaf = name.rpartition(".")
        if leaf == "weight" and (mean := folds.get(f"{layer}.input_mean")) is not None:
            parts = [up @ (down @ mean.float()) for down, up in change.factors()]
            if (own := changes.get(f"{layer}.bias")) and own.difference is not None:
                parts.append(own.difference)
            changes[f"{layer}.bias"] = Change(difference=sum(parts[1:], parts[0]))
    return {name: _folded(change, name, folds) for name, change in changes.items()}


def _folded(change: Change, name: str, folds: Mapping[str, Tensor]) -> Change:
    layer, _, leaf = name.rpartition(".")

    def with_inputs(matrix: Tensor | None) -> Tensor | None:
        if matrix is None or leaf != "weight":
            return matrix
        matrix = matrix * folds.get(f"{layer}.input_scale", 1.0)
        return matrix[..., folds.get(f"{layer}.input_order", slice(None))]

    def with_outputs(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        tensor = (tensor.movedim(0, -1) / folds.get(f"{layer}.output_scale", 1.0)).movedim(-1, 0)
        return tensor[folds.get(f"{layer}.output_order", slice(None))].contiguous()

    difference = with_outputs(with_inputs(change.difference))
    return Change(with_inputs(change.down), with_outputs(change.up), difference)
