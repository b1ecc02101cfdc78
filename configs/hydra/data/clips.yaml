train: null  # a video, a folder of clips or tar patterns, comma-separated; null is the demo's clip
val: null  # the same forms; null validates on the first clips of `train`
weights: null  # one for each source in `train`; null makes every sample equally likely

batch_size: 1  # samples in one forward pass
global_batch_size: null  # samples in one optimizer step, by accumulation; null is one batch

frames: ???
height: ???
width: ???
fps: ???

shuffle_buffer: 1000  # shards are shuffled, then samples inside a window of this many
num_workers: 2  # processes that decode a dataset too large to keep
keep_encoded: 16  # a dataset of up to this many clips is decoded and encoded once, and kept
