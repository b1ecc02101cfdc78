_target_: videodit.models.wan.Wan
family: wan
variant: null  # a file of defaults in model/wan; null goes by `pretrained`, and is `nano` without it
pretrained: null  # a folder or Hub id, in diffusers' layout or Wan's own; null is the variant's
revision: null  # a branch, tag or commit of that Hub id
from_scratch: false  # take its sizes and encoders, and start the transformer as Wan's code does

# A file or folder to use in place of one part: diffusers', Wan's own, ComfyUI's, or an export.
transformer: null  # the high-noise expert, where there are two
transformer_2: null  # the low-noise one
vae: null
text_encoder: null
image_encoder: null

boundary: ???  # the shifted sigma at which two experts meet; null is the pipeline's own
train_experts: both  # or high_noise or low_noise
attention_dropout: 0.0  # of each attention layer's output
ffn_dropout: 0.0  # of the feed-forward layer's hidden units

# The shape of nano. A pretrained model brings its own.
form: ???  # t2v, i2v, i2v_clip, flf2v_clip, ti2v or vace
layers: ???
heads: ???
head_dim: ???
ffn_dim: ???
