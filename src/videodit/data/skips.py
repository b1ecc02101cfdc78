"""When skipping samples is no longer acceptable."""

from collections.abc import Iterable
from itertools import islice

from videodit.core.errors import UserError
from videodit.data.shards.index import Skip

NO_CAPTION = "it has no caption (data.allow_empty_captions=true accepts that)"
_EXAMPLES = 5


def check_skips(source: str, total: int, skipped: int, skips: Iterable[Skip], limit: float) -> None:
    """`total` counts the skipped samples too. `skips` is read only to make the message."""
    if total == 0:
        raise UserError(f"{source} holds no videos, images, shards or metadata file")
    if skipped < total and skipped <= limit * total:
        return
    if skipped >= total:
        heading = f"{source} has no usable sample:"
    else:
        heading = (
            f"{skipped:,} of the {total:,} samples of {source} are unusable, which is over "
            f"data.max_skip_share={limit:g}: repair them, or raise that"
        )
    lines = [str(skip) for skip in islice(skips, _EXAMPLES)]
    more = [f"and {skipped - len(lines):,} more"] if skipped > len(lines) else []
    raise UserError("\n  ".join([heading, *lines, *more]))
