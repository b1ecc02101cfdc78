"""Other tools' tars as a dataset, for `videodit pack` to regroup, rename and index."""

from collections import defaultdict
from collections.abc import Sequence

from videodit.core.errors import UserError
from videodit.data.files import File
from videodit.data.layouts.dataset import Dataset, Item, Slice
from videodit.data.shards.store import load_index
from videodit.data.shards.tar import read_caption


def from_shards(shards: Sequence[File]) -> Dataset:
    items, layout, has_captions = [], "", False
    for shard in shards:
        index = load_index(shard)
        layout = layout or index.layout
        items += [Item(skip.name, None, problem=skip.reason) for skip in index.skipped]
        with shard.open() as file:
            for entry in index.entries:
                if entry.kind not in ("media", "prompt"):
                    raise UserError(
                        f"{shard.location} is one of {index.layout}, which need no packing: "
                        "give them to data.train as they are"
                    )
                parts = defaultdict(list)
                for role, member in entry.members.items():
                    part = Slice(shard, member.offset, member.size, member.extension)
                    parts[role.split(".")[0]].append(part)
                parts.pop("caption", None)
                target = next(iter(parts.pop("target", [])), None)
                items.append(Item(entry.name, target, read_caption(file, entry.members), parts))
                has_captions |= not entry.details.get("caption_optional")
    return Dataset(layout, items, has_captions)
