"""Detecting which layout a file or folder is in, and calling that layout's reader."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain
from pathlib import Path

from videodit.core.errors import UserError
from videodit.data.layouts import folders, metadata
from videodit.data.layouts.dataset import (
    Base,
    Dataset,
    Item,
    LayoutOptions,
    choose_base,
    extension,
    is_media,
    nfc,
    visible_files,
)
from videodit.data.layouts.metadata import prompt_lines
from videodit.data.layouts.musubi import is_dataset_toml, musubi
from videodit.data.layouts.sidecars import (
    Sidecars,
    caption_tables,
    check_none_unused,
    is_record,
    lacks_caption,
    text_if_any,
)
from videodit.data.layouts.tables import TABLE_EXTENSIONS, read_toml
from videodit.data.shards.index import Skip
from videodit.files.inventory import is_output, is_sample
from videodit.files.text import printable, read_text
from videodit.media.read import VIDEO_EXTENSIONS

_TABLE_NAMES = ("metadata", "meta", "dataset", "videos2caption")
_VIDEO_LISTS = ("videos.txt", "video.txt")
_IMAGE_LISTS = ("images.txt", "image.txt")
_PROMPT_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
_SPLITS = {"train": ("train",), "val": ("validation", "valid", "val", "test")}


def find_dataset(source: Path, options: LayoutOptions) -> Dataset:
    """List the samples of a folder, a metadata file, a file of prompts or one video or image."""
    if not source.exists():
        raise UserError(f"{source} does not exist: check the path")
    if source.is_dir():
        return _in_folder(source, options)
    name, kind = source.name.lower(), extension(source)
    if is_media(source):
        return folders.lone_file(source, options)
    if kind == "json" and (captioned := folders.listed_captions(source, options)):
        return captioned
    if kind in TABLE_EXTENSIONS or (kind == "toml" and "prompt" in read_toml(source)):
        return _with_sidecars(metadata.table(source, options))
    if kind == "toml":
        return musubi(source, options)
    if name == "merge.txt":
        return _with_sidecars(_merge_file(source, options))
    is_list = name in _VIDEO_LISTS + _IMAGE_LISTS + _PROMPT_LISTS
    if is_list and (listed := _two_lists(source.parent, options, name)):
        return listed
    if kind == "txt":
        return prompt_lines(source, options)
    raise UserError(
        f"{source} is not a video, an image, a shard or a metadata file "
        f"({', '.join(TABLE_EXTENSIONS)}, toml, merge.txt, videos.txt with prompt.txt)"
    )


def _with_sidecars(table: Dataset) -> Dataset:
    """Give the rows that have no caption the one beside their file."""
    return replace(table, items=Sidecars(None).fill(table.items))


def loose_data(folder: Path) -> Path | None:
    """Return a video or a metadata file that lies directly in the folder, or None."""
    files = (path for path in sorted(folder.iterdir()) if path.name[0] != ".")
    return next((f for f in files if extension(f) in VIDEO_EXTENSIONS or _is_table(f)), None)


def _is_table(file: Path) -> bool:
    return file.stem.lower() in _TABLE_NAMES and extension(file) in TABLE_EXTENSIONS


def _in_folder(folder: Path, options: LayoutOptions) -> Dataset:
    files = sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
    prompts = [f for f in files if f.name == "validation.json" and options.split == "val"]
    tomls = [f for f in files if is_dataset_toml(f)]
    tables = [f for f in files if _is_table(f) and not is_record(f)]
    captioned = {f.stem for f in files if is_media(f)}  # merge.txt may be merge.mp4's caption
    merges = [f for f in files if f.name == "merge.txt" and "merge" not in captioned]
    if listing := prompts or tomls or tables or merges:
        dataset = find_dataset(listed := _only(listing), options)
        return _with_the_rest(dataset, listed) if listed in tables and dataset.listed else dataset
    if lists := _two_lists(folder, options):
        return lists
    if (folder / "input").is_dir() and (folder / "output").is_dir():
        return folders.pairs(folder, options)
    # Beside other clips, `train/` is not a split.
    names = {path.name for path in folder.iterdir() if path.is_dir() and path.name[0] != "."}
    others = names - {*_SPLITS["train"], *_SPLITS["val"]}
    only_splits = "train" in names and all(_holds_only_outputs(folder / name) for name in others)
    if only_splits and all(is_sample(f) for f in files if is_media(f)):
        split = next((name for name in _SPLITS[options.split] if (folder / name).is_dir()), None)
        if split is None:
            raise UserError(f"{folder} has train/ but no validation/ or test/: name a subfolder")
        dataset = _in_folder(folder / split, options)
        return replace(dataset, layout=f"{dataset.layout}, in {split}/")
    for file in (file for file in files if file.name.lower() == "captions.json"):
        if found := folders.listed_captions(file, options):
            return found

    dataset, everything = folders.sidecars(folder, options), visible_files(folder)
    tables = [] if is_output(folder) else [f for f in files if extension(f) in TABLE_EXTENSIONS]
    if dataset.items and not any(map(lacks_caption, dataset.items)):
        for table in (table for table in tables if "caption" in table.stem.lower()):
            _joined(find_dataset(table, options), table, dataset)  # which refuses a disagreement
        return dataset
    if dataset.items:
        or_lists = not any(item.caption for item in dataset.items)
        tables = caption_tables(tables, everything) or caption_tables(tables, everything, or_lists)
    if tables:  # a table by another name
        table = _only(tables)
        dataset = _joined(find_dataset(table, options), table, dataset)
    check_none_unused(dataset.items, [file for file in everything if file not in tables])
    return dataset


def _only(listings: list[Path]) -> Path:
    if len(listings) > 1:
        names = " and ".join(file.name for file in listings[:3])
        raise UserError(
            f"{listings[0].parent} holds {names}: move all but one away, or name one of them"
        )
    return listings[0]


def _real(file: Path) -> Path:
    return Path(nfc(file.parent.resolve() / file.name))


def _paths_of(items: list[Item]) -> set[Path]:
    """Return the real paths of the files and folders that these samples are made of."""
    named = (f for i in items for f in (i.target, i.caption, *chain(*i.extras.values())))
    return {_real(file) for file in named if isinstance(file, Path)}


def _with_the_rest(dataset: Dataset, table: Path) -> Dataset:
    """Count the files in a table's folder that it leaves out. Refuse it if one has a caption."""
    files = [file for file in visible_files(table.parent) if file != table]
    check_none_unused(dataset.items, files)
    listed, beside = _paths_of(dataset.items), Sidecars(None)
    skipped = {Path(item.name).name for item in dataset.items if item.problem}
    with_samples, unused = {path.parent for path in listed}, []
    for file in files:
        path = _real(file)
        if file.name in skipped or path in listed or path.parent in listed:
            continue
        if is_media(file) and path.parent in with_samples and beside.caption(file):
            raise UserError(
                f"{file} has a caption beside it, and no row in {table.name}: add one, or remove "
                f"{table.name} to use the captions beside the files, or name {table} in place of "
                "the folder to use its rows alone"
            )
        unused.append(Skip(printable(file.relative_to(table.parent)), f"{table.name} omits it"))
    return replace(dataset, unused=unused)


def _joined(table: Dataset, path: Path, loose: Dataset) -> Dataset:
    """Add to a table's samples the captioned files that it leaves out, and count the others."""
    captions = defaultdict(set)
    for item in table.items:
        if isinstance(item.target, Path):
            captions[_real(item.target)].add(text_if_any(item.caption))
    listed, more, unused = _paths_of(table.items), [], []
    for item in loose.items:
        key, own = _real(Path(str(item.target))), text_if_any(item.caption)
        if own and key in captions and own not in captions[key]:
            raise UserError(
                f"{item.name} has one caption beside it and another in {path}: remove one, or "
                f"name {path.name} in place of the folder to use the table"
            )
        if key in listed or key.parent in listed:
            continue
        if own:
            more.append(item)
        else:
            unused.append(Skip(item.name, f"{path.name} omits it"))
    return replace(table, items=table.items + more, unused=unused)


def _holds_only_outputs(folder: Path) -> bool:
    if is_output(folder):
        return True
    inside = list(folder.glob("[!.]*"))
    return bool(inside) and all(path.is_dir() and _holds_only_outputs(path) for path in inside)


def _two_lists(folder: Path, options: LayoutOptions, named: str = "") -> Dataset | None:
    """List the samples of `videos.txt` and `prompt.txt`, or their like. `named` is the user's."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    stems = {file.stem for file in files if is_media(file)}
    texts = [file for file in files if extension(file) == "txt" and file.stem not in stems]
    videos, images, prompts = (
        [file for file in texts if file.name.lower() in ([named] if named in names else names)]
        for names in (_VIDEO_LISTS, _IMAGE_LISTS, _PROMPT_LISTS)
    )
    if videos and not prompts:
        raise UserError(
            f"{videos[0]} has no prompt.txt beside it: add one, with a line for each video"
        )
    if not (prompts and (videos or images)):
        return None
    lists = _only(videos or images), _only(prompts)
    return metadata.two_lists(*lists, [file for file in texts if file not in lists], options)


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
