"""Shards, which are tars and TFRecord files: writing and indexing them, and reading one sample.

`writer.py` writes a tar for `pack` and `encode`. `tar.py` and `tfrecord.py` scan a shard once into
the index of `index.py`, which `store.py` caches. With an entry of it from `data/source.py`,
`reader.py` seeks straight to a sample, and has `media/read.py` or `tensors.py` decode it.
"""
