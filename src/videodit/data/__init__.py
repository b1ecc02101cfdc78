"""From the user's files to the samples of each step.

Once, at the start, `open.py` opens each entry of `data.train`:

    find_shards.py    finds its tars, or has layouts/ list its loose files
    pack.py           packs loose files into tars in the cache
    shards/store.py   loads or builds each tar's index
    rules.py          makes samples of each index's entries, each in its bucket
    source.py         counts the usable samples of each shard and bucket
    encoded.py        checks that any stored latents suit the run

`hold_out.py` then sets a few files aside for validation. For each step, a DataLoader worker of
`training/datamodule.py` goes through:

    stream.py         picks the step's samples, from the seed and the step alone
    source.py         looks each one up in its shard's index
    reader.py         reads its bytes, which `media/read.py` decodes into a `Clip`

Back in the main process, `encoder.py` runs the VAE and the text encoder on each `Clip`, and the
datamodule collates the results into the `Batch`es of `training_step`. `encode.py` runs the encoders
ahead of training instead, for `videodit encode`.
"""
