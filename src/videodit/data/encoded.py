"""Whether stored latents suit a run: its model, task and framing, and the files they came from."""

from dataclasses import astuple
from itertools import chain, product
from pathlib import Path

from videodit.core.batch import Conditions
from videodit.core.errors import Damaged, UserError, redact_urls
from videodit.core.threads import map_in_threads
from videodit.data.captions import Captions, caption_checksum
from videodit.data.find_shards import MANIFEST, Manifest, find_files
from videodit.data.layouts.dataset import Content, Dataset, LayoutOptions, visible_files
from videodit.data.rules import DataSettings
from videodit.data.shards.index import LATENT_KINDS
from videodit.data.shards.tensors import ENCODE_AGAIN
from videodit.data.source import ShardSource, Source
from videodit.data.spec import DataSpec
from videodit.files.checksums import digest_of
from videodit.files.paths import exists
from videodit.files.read import is_remote, read_if_present
from videodit.files.tensor_files import tensors_from_bytes

PLAIN = "task=t2v"
"""The `Task.encoding` of latents that have no condition but text."""
DECODING = 3
"""Numbers the rules of reading samples. Encoded tars record it, and those that do not had 1."""
_AGAIN = "run `videodit encode` again with these settings"


def check_latents(settings: DataSettings, source: ShardSource, number: int | None) -> None:
    """Raise UserError if a source holds latents that do not fit the model, task or augmentation.

    `number` is the source's place in `data.train`, or None for one of `data.val`.
    """
    if not (kinds := [kind for kind in source.stats.kinds if kind in LATENT_KINDS]):
        return
    data, is_foreign = settings.data, kinds != ["encoded"]
    if is_foreign and task_encoding(settings) != PLAIN:
        raise UserError(
            f"{source.pattern} holds latents and text alone, and {task_encoding(settings)} needs "
            "the pixels: train on the videos, or on what `videodit encode` makes of them"
        )
    if number is not None and (data.views.is_random or (is_foreign and data.window == "center")):
        raise UserError(
            f"{source.pattern} holds latents, which cannot be cropped, flipped or cut: remove "
            "data.crop, data.flip and data.window"
        )
    if data.captions and is_foreign:
        raise UserError(
            f"{source.pattern} holds text embeddings, to which nothing can be added: remove "
            "data.trigger and data.default_caption"
        )
    if source.rules.latents.mean is None and not all(map(source.rules.is_normalized, kinds)):
        raise UserError(
            f"{source.pattern} is taken to hold raw VAE latents, and this model has no such VAE: "
            "set model.pretrained, or data.latents_normalized=true"
        )
    for made in source.stats.encodings:
        differences = [(made.get("task", PLAIN), task_encoding(settings), "for")]
        if not framed_as(settings, made["framing"], number):
            differences.append((made["framing"], framing(settings, data, number), "as"))
        if data.captions:
            differences.append((made.get("captions", str(Captions())), str(data.captions), "with"))
        for theirs, asked, word in differences:
            if theirs != asked:
                raise UserError(
                    f"{source.pattern} was encoded {word} {theirs}, and the config asks for "
                    f"{asked}: change the config, or {_AGAIN}"
                )
        for part, ours in _encoder_ids(settings).items():
            if ours is not None and made.get(part, ours) != ours:
                raise UserError(
                    f"{source.pattern} was encoded with another {_label(part)}: {_AGAIN}"
                )


def check_fresh(settings: DataSettings, sources: list[Source]) -> None:
    """Raise UserError if `videodit encode` might now make other latents than a source holds."""
    for source in () if settings.data.allow_stale else sources:
        if isinstance(source, ShardSource) and (reason := _why_stale(settings, source)):
            raise UserError(
                f"{source.pattern} {reason}: {_AGAIN}, which encodes only what that affects. To "
                "train on it as it is, add data.allow_stale=true"
            )


def _why_stale(settings: DataSettings, source: ShardSource) -> str | None:
    if not source.stats.encodings:
        return None
    for made in source.stats.encodings:
        if "decoding" not in made:
            return (
                "was encoded by a version that misread mirrored, cropped and interlaced videos, "
                "colour profiles, and the timing of controls"
            )
        starts_later = not made["framing"].endswith("from the start")
        gives_last = made.get("task", PLAIN).startswith("task=flf2v")
        is_old = int(made["decoding"]) < DECODING
        if is_old and settings.task.needs.motion and (starts_later or gives_last):
            return "was encoded by a version that gave each window its file's first and last image"
        for part, ours in _encoder_ids(settings).items():
            if ours is None and part in made and made.get("origin") != encoders_origin(settings):
                return (
                    f"may have been encoded with another {_label(part)}, whose weights are not "
                    "here to compare"
                )
    manifest = Manifest.load(source.shards[0].sibling(MANIFEST))
    if manifest is None or is_remote(manifest.source):
        return None
    try:
        now = manifest_of(manifest.source, manifest.options)
    except UserError as error:
        if not exists(manifest.source):
            return None  # the originals need not be on this machine
        return f"was encoded from files that are now refused ({error})"
    if now and (now.stamp != manifest.stamp or manifest.captions not in (None, now.captions)):
        return f"was encoded from {manifest.source}, which has changed since"
    return None


def framing(settings: DataSettings, data: DataSpec, number: int | None) -> str:
    """Describe what decides which pixels of a source are encoded. Encoded tars record this text."""
    window = f"from the {data.window}"
    if data.window == "all":
        window = "in all windows, to the last frame" if data.overlap else "in all windows"
    return f"{data.buckets_of(number, settings.model.geometry())}, {window}"


def task_encoding(settings: DataSettings) -> str:
    return settings.task.encoding(settings.model.inputs())


def encoders_origin(settings: DataSettings) -> str:
    """Return a digest of the settings that say where the encoders come from."""
    model = settings.model
    parts = (part for part in getattr(model, "swappable", ()) if "transformer" not in part)
    places = [getattr(model, key, None) for key in ("revision", *parts)]
    return digest_of(redact_urls([model.origin(), *places]))


def manifest_of(pattern: str, options: LayoutOptions) -> Manifest | None:
    """Return a source's manifest as it is now, or None if the source holds nothing."""
    found, name = find_files(pattern, options), redact_urls(pattern)
    if not isinstance(found, Dataset):
        return Manifest(name, options, digest_of(redact_urls(list(map(astuple, found)))))
    if not found.items:
        return None
    # The captions' contents count too, since an edit can keep a file's stamp.
    files = (item.caption for item in found.items if isinstance(item.caption, Path))
    captions = digest_of(list(map_in_threads(caption_checksum, filter(Path.is_file, files))))

    def stamp(content: Content | str | None) -> object:
        """Return what changes when a file does. Its contents are not read."""
        if not isinstance(content, Path) or not content.exists():
            return None
        files = visible_files(content) if content.is_dir() else [content]
        # The mode counts, since a file that could not be read may be repaired by chmod alone.
        return [(s.st_size, s.st_mtime_ns, s.st_mode) for s in map(Path.stat, files)]

    stamps = []
    for item in found.items:
        own_files = [item.target, item.caption, *chain.from_iterable(item.extras.values())]
        own = [item.own] if item.own else []
        stamps.append(digest_of(item, [stamp(file) for file in own_files], *own))
    return Manifest(name, options, digest_of(found.layout, found.has_captions, stamps), captions)


def framed_as(settings: DataSettings, encoded: str, number: int | None) -> DataSpec | None:
    """Return the `data` section that gives an encoding's framing, or None if none does.

    It differs from the config's only in defaults that choose shapes and windows.
    """
    data, buckets = settings.data, settings.data.buckets
    choices: dict[str, list[object]] = {
        "window": [data.window, "all", "start", "center"],
        "overlap": [data.overlap, not data.overlap],
        "buckets.auto": [buckets.auto, not (buckets.auto or buckets.sizes or buckets.frames)],
    }
    free = (each[:1] if f"data.{key}" in settings.given else each for key, each in choices.items())
    for window, overlap, auto in product(*free):
        changes = {"window": window, "overlap": overlap}
        other = data.model_copy(
            update=changes | {"buckets": buckets.model_copy(update={"auto": auto})}
        )
        if framing(settings, other, number) == encoded:
            return other
    return None


def _encoder_ids(settings: DataSettings) -> dict[str, str | None]:
    return settings.model.encoder_ids_at_hand(["codec", "sound"] if settings.validates else [])


def _label(part: str) -> str:
    return {"codec": "VAE", "sound": "audio VAE"}.get(part, f"{part} encoder")


def prompt_name(prompt: str, text_encoder: str) -> str:
    """Return the name of the file that holds a prompt's tensors from this text encoder."""
    return f"prompt-{digest_of(prompt, text_encoder)}.safetensors"


def stored_prompt(sources: list[Source], prompt: str) -> Conditions | None:
    """Return a prompt's text tensors, if `videodit encode` stored them with one of the sources."""
    for source in sources:
        for made in source.stats.encodings:
            assert isinstance(source, ShardSource)
            location = source.shards[0].sibling(prompt_name(prompt, made["text"]))
            if (raw := read_if_present(location)) is not None:
                try:
                    return tensors_from_bytes(raw, location)
                except Damaged:
                    raise Damaged.file(location, ENCODE_AGAIN) from None
    return None
