"""`videodit encode`: tars of latents and text embeddings, so that training needs no encoder."""

from pathlib import Path

from videodit.config.specs import Config
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.data.encoded import MANIFEST
from videodit.data.shards.index import LATENT_KINDS
from videodit.inputs.encoded_folder import EncodedFolder, Tally
from videodit.inputs.sources import (
    fitted_to,
    has_kind,
    open_sources,
)
from videodit.models.encoders import Encoders


def encode(config: Config, out: Path, compute: Compute, rank: int = 0, world: int = 1) -> Tally:
    """Into `out`, or into `out/source-N` for each of several sources."""
    if config.data.views.is_random:
        raise UserError(
            "encoding fixes one view of each clip: remove the random data.crop, data.flip or "
            "data.window"
        )
    if config.task.draws_inputs:
        raise UserError("encoding fixes one mask for each clip: add task.masks=[]")
    sources = open_sources(config, "train")
    if has_kind(sources, "synthetic", *LATENT_KINDS):
        raise UserError("data.train holds latents already: train on it as it is")
    if has_kind(sources, "prompt"):
        raise UserError("data.train holds prompts with no video to encode: train on it as it is")
    config = fitted_to(config, sources)
    config.model.check_files(encoders=("codec", "text", "image", "sound"))
    folders = [out / f"source-{n}" for n in range(len(sources))] if len(sources) > 1 else [out]
    for folder in folders:
        theirs = folder.is_file() or any(not p.name.startswith(".") for p in folder.glob("*"))
        if theirs and not (folder / MANIFEST).exists():
            raise UserError(
                f"{folder} holds files that `videodit encode` did not write: name another"
            )
    tally, encoders = Tally(folders), Encoders(config.model, compute)
    pairs = zip(sources, folders, strict=True)
    for writer in [
        EncodedFolder(config, source, folder, encoders, tally) for source, folder in pairs
    ]:
        writer.fill(rank, world)
    return tally
