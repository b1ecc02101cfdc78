# Videos, pictures or latents, from files or URLs.
train: null  # comma-separated videos, folders, metadata files or shard patterns
demo_clips: null  # without `train`, use up to 6 clips of the demo; null is 1 for nano, and 0 for pretrained weights
val: null  # as `train`; null validates on the held-out files, or else on the first training samples
hold_out: auto  # how many files of `train` only validate; auto is 4 from 50 files up, or up to 4 for validation.keep_best, unless `val` has videos
weights: null  # one for each source in `train`; null makes every sample equally likely
sizes: null  # a height and width for each source, such as [[1024,1024],null]; null is those below

video_column: null  # its name in a metadata file; null tries the usual names
caption_column: null  # its name in a metadata file; null tries the usual names
root: null  # where a metadata file's relative paths start; null looks beside the file
allow_empty_captions: null  # samples with no caption: true uses them, false skips them, null uses them unless most have none
trigger: null  # a word to put before each caption that lacks it, or where one has [trigger]
default_caption: null  # for a sample that has none
max_skip_share: 0.5  # stop when more of a source than this is unusable
allow_stale: false  # train on encoded tars that may be out of date
latents_normalized: null  # whether other trainers' latents are normalised; null says only MaxDiffusion's

batch_size: 1  # samples in one forward pass
global_batch_size: null  # samples in one optimizer step, by accumulation; null is one batch
# Such as 4096: a bucket of stills or short clips takes a multiple of both batch sizes, so that each
# sample's place holds up to this many tokens, and never more than in the largest bucket.
batch_tokens: null

frames: ???  # a clip's length: 4n+1 for Wan, and 8n+1 for LTX-2
height: ???  # in pixels
width: ???  # in pixels
fps: ???  # the rate at which frames are picked
buckets:
  sizes: []  # more heights and widths, such as [[832,480],[640,640]]
  frames: []  # more lengths, such as [17,49]
  auto: ???  # in place of those: each file's own shape at this area, and its length up to these frames
crop: center  # where the picture is cut
flip: false  # mirror half of the samples
window: ???  # which stretch of a longer video is used; all makes a sample of each
overlap: true  # under window=all, cover a short rest of a video with a window that overlaps the one before
caption_dropout: 0.0  # the share of samples that get the empty caption

order: one_pass  # one_pass has every sample once in each epoch
shuffle_buffer: 1000  # shards are shuffled, then samples inside a window of this many
repeat_batch: false  # the first step's samples at every step
num_workers: 2  # processes that read a dataset too large to keep
keep_encoded: auto  # a dataset of up to this many samples is encoded once, and kept; auto is what fits in memory
offload_text_encoder: false  # keep it on the host, and bring each layer to the GPU as it runs
