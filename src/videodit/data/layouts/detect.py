"""Detecting which layout a file or folder is in, and calling that layout's reader."""

from dataclasses import replace
from pathlib import Path

from videodit.core.errors import UserError
from videodit.core.inventory import is_output, is_sample
from videodit.core.text import read_text
from videodit.data.layouts import folders, metadata
from videodit.data.layouts.dataset import (
    Dataset,
    Item,
    LayoutOptions,
    extension,
    printable,
)
from videodit.data.layouts.media_paths import Base, choose_base
from videodit.data.layouts.musubi import is_dataset_toml, musubi
from videodit.data.layouts.previews import with_flags
from videodit.data.layouts.tables import TABLE_EXTENSIONS
from videodit.data.text import is_comment
from videodit.media.read import MEDIA_EXTENSIONS, VIDEO_EXTENSIONS

PROMPT_LINES = "a prompt on each line"
_TABLE_NAMES = ("metadata", "meta", "dataset", "videos2caption")
_VIDEO_LISTS = ("videos.txt", "video.txt")
_PROMPT_LISTS = ("prompt.txt", "prompts.txt")
_SPLITS = {"train": ("train",), "val": ("validation", "valid", "val", "test")}


def find_dataset(source: Path, options: LayoutOptions) -> Dataset:
    """List the samples of a folder, a metadata file or a single video or image."""
    if not source.exists():
        raise UserError(f"{source} does not exist: check the path")
    if source.is_dir():
        return _in_folder(source, options)
    name, kind = source.name.lower(), extension(source)
    if kind in MEDIA_EXTENSIONS:
        return folders.lone_file(source)
    if kind == "json" and (captioned := folders.listed_captions(source)):
        return captioned
    if kind in TABLE_EXTENSIONS:
        return metadata.table(source, options)
    if kind == "toml":
        return musubi(source, options)
    if name == "merge.txt":
        return _merge_file(source, options)
    if name in _VIDEO_LISTS + _PROMPT_LISTS and (lists := _two_lists(source.parent)):
        return metadata.two_lists(*lists, options)
    if kind == "txt":
        lines = enumerate(read_text(source).split("\n"), start=1)
        items = [
            Item(f"line {n}", None, printable(line.strip())) for n, line in lines if line.strip()
        ]
        return (
            _previews(source, items, options)
            if options.split == "val"
            else Dataset(PROMPT_LINES, items)
        )
    raise UserError(
        f"{source} is not a video, an image, a shard or a metadata file "
        f"({', '.join(TABLE_EXTENSIONS)}, toml, merge.txt, videos.txt with prompt.txt)"
    )


def _previews(file: Path, lines: list[Item], options: LayoutOptions) -> Dataset:
    """List the prompts of `data.val`, each with what its flags ask for."""
    found = [
        with_flags(line, file, options.root) for line in lines if not is_comment(str(line.caption))
    ]
    unknown = ", ".join(sorted({flag for _, flags in found for flag in flags}))
    notes = [f"{file.name} has flags that are ignored: {unknown}"] if unknown else []
    return Dataset(PROMPT_LINES, [item for item, _ in found], notes=notes)


def loose_data(folder: Path) -> Path | None:
    """Return a video or a metadata file that lies directly in the folder, or None."""
    files = (path for path in sorted(folder.iterdir()) if path.name[0] != ".")
    return next((f for f in files if extension(f) in VIDEO_EXTENSIONS or _is_table(f)), None)


def _is_table(file: Path) -> bool:
    return file.stem.lower() in _TABLE_NAMES and extension(file) in TABLE_EXTENSIONS


def _in_folder(folder: Path, options: LayoutOptions) -> Dataset:
    files = sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
    tables = [f for f in files if _is_table(f)]
    prompts = [f for f in files if f.name == "validation.json"]
    tomls = [f for f in files if is_dataset_toml(f)]
    merges = [f for f in files if f.name == "merge.txt" and not _is_caption(f, files)]
    listing = prompts if prompts and options.split == "val" else tomls or tables or merges
    if len(listing) > 1:
        raise UserError(f"{folder} holds {' and '.join(f.name for f in listing)}: name one of them")
    if listing:
        return find_dataset(listing[0], options)
    if lists := _two_lists(folder):
        return metadata.two_lists(*lists, options)
    if (folder / "input").is_dir() and (folder / "output").is_dir():
        return folders.pairs(folder)
    if _is_split(folder, files):
        return _in_split(folder, options)

    if (named := folder / "captions.json").is_file() and (found := folders.listed_captions(named)):
        return found
    dataset = folders.sidecars(folder)
    others = [f for f in files if extension(f) in TABLE_EXTENSIONS and not is_output(folder)]
    if len(others) == 1 and not any(item.caption for item in dataset.items):
        return find_dataset(others[0], options)  # a table by another name, and no other captions
    return dataset


def _is_split(folder: Path, files: list[Path]) -> bool:
    """Return whether a folder holds only splits. Beside other clips, `train/` is not a split."""
    names = {path.name for path in folder.iterdir() if path.is_dir() and path.name[0] != "."}
    others = names - {*_SPLITS["train"], *_SPLITS["val"]}
    only_splits = "train" in names and all(_holds_only_outputs(folder / name) for name in others)
    return only_splits and all(is_sample(f) for f in files if extension(f) in MEDIA_EXTENSIONS)


def _holds_only_outputs(folder: Path) -> bool:
    if is_output(folder):
        return True
    inside = list(folder.glob("[!.]*"))
    return bool(inside) and all(path.is_dir() and _holds_only_outputs(path) for path in inside)


def _in_split(folder: Path, options: LayoutOptions) -> Dataset:
    split = next((name for name in _SPLITS[options.split] if (folder / name).is_dir()), None)
    if split is None:
        raise UserError(f"{folder} has train/ but no validation/ or test/: name a subfolder")
    dataset = _in_folder(folder / split, options)
    return replace(dataset, layout=f"{dataset.layout}, in {split}/")


def _is_caption(file: Path, files: list[Path]) -> bool:
    return any(f.stem == file.stem and extension(f) in MEDIA_EXTENSIONS for f in files)


def _two_lists(folder: Path) -> tuple[Path, Path] | None:
    files = [path for path in folder.iterdir() if path.is_file()]
    videos, prompts = (
        next((f for f in files if f.name.lower() in names and not _is_caption(f, files)), None)
        for names in (_VIDEO_LISTS, _PROMPT_LISTS)
    )
    if videos and not prompts:
        raise UserError(
            f"{videos} has no prompt.txt beside it: add one, with a line for each video"
        )
    return (videos, prompts) if videos and prompts else None


def _merge_file(path: Path, options: LayoutOptions) -> Dataset:
    """Read FastVideo's merge.txt, whose lines are `FOLDER,JSON`, relative to where it was run."""

    def find(written: str) -> Path:
        base = choose_base([written], [path.parent, *path.parent.parents, Path.cwd()])
        found = base.locate(written) or Base(path.parent).locate(Path(written.strip()).name)
        if found is None:
            raise UserError(f"{path} names {written.strip()}, which does not exist")
        return found

    items = []
    for line in filter(str.strip, read_text(path).split("\n")):
        folder, comma, listing = line.partition(",")
        if not comma:
            raise UserError(f"{path} should have a folder, a comma and a JSON file on each line")
        videos = find(folder) / "videos" if (find(folder) / "videos").is_dir() else find(folder)
        items += metadata.table(find(listing), replace(options, root=options.root or videos)).items
    return Dataset("FastVideo (merge.txt)", items, listed=True)
