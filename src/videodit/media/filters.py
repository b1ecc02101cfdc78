"""Running frames through FFmpeg's filters."""

from collections.abc import Sequence

import av

Filter = tuple[str, str]
"""A filter's name, and its options."""


def filter_graph(like: av.VideoFrame, filters: Sequence[Filter]) -> av.filter.Graph:
    """Return a chain of filters for frames of the size, format and colours of this one."""
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        f"video_size={like.width}x{like.height}:pix_fmt={like.format.name}:time_base=1/1000:"
        f"pixel_aspect=1/1:colorspace={like.colorspace}:range={like.color_range}",
    )
    chain = [graph.add(name, options) for name, options in filters]
    graph.link_nodes(source, *chain, graph.add("buffersink")).configure()
    return graph
