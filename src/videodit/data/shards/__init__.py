"""Shards, which are tars and TFRecord files: their formats and their indexes.

`tar.py` writes a tar for `pack` and `encode`. It and `tfrecord.py` scan a shard once into the index
of `index.py`, which `store.py` caches. With an entry of that index, `data/reader.py` seeks straight
to a sample, and has `media/read.py` or `tensors.py` decode it.
"""
