"""Building the model of each of a method's roles, such as the student or a teacher."""

from collections.abc import Mapping
from functools import partial

from videodit.assembly import assemble
from videodit.methods.method import STUDENT
from videodit.models.denoiser import Denoiser
from videodit.runs.start_weights import starting_weights
from videodit.training.launch import Launch


def build_role(
    launch: Launch, name: str, built: Mapping[str, Denoiser], base_digests: dict[str, str]
) -> Denoiser:
    """Build and load a role's denoiser, which shares frozen weights with those already `built`.

    The digests of its frozen weights are added to `base_digests`, or checked against those that a
    checkpoint has put there.
    """
    config, role_config, start = launch.config, launch.config.role(name), launch.start
    weights = partial(
        starting_weights,
        config,
        name,
        checkpoint=start.checkpoint,
        init_from=start.weights if name == STUDENT else start.roles.get(name),
        base_digests=base_digests,
    )
    denoiser = assemble(
        role_config.model,
        role_config.precision,
        config.strategy,
        launch.compute,
        launch.mesh,
        experts=config.trainables(name),
        block_wrapper=config.block_wrapper.at_level(launch.checkpointing_level),
        weights=weights,
        twins=[twin for other, twin in built.items() if config.start_alike(other, name)],
    )
    if name == STUDENT and start.calibrated:
        for expert, prepared in denoiser.prepared.items():
            prepared.load_state_dict(start.calibrated.weight_scales(expert))
    return denoiser
