_target_: videodit.models.wan.Wan
family: wan
variant: null  # a file of defaults in model/wan; null goes by `pretrained`, and is `nano` without it
pretrained: null  # a folder or Hub id, in diffusers' layout or Wan's own; null is the variant's
revision: null  # a branch, tag or commit of that Hub id
from_scratch: false  # take its sizes and encoders, and start the transformer as Wan's code does

transformer: null  # a file, folder or export in place of the transformer, or of the high-noise expert
transformer_2: null  # the same for the low-noise expert
vae: null  # the same for the VAE
text_encoder: null  # the same for UMT5
image_encoder: null  # the same for CLIP

boundary: ???  # the shifted sigma at which two experts meet; null is the pipeline's own
train_experts: both  # which of two experts train
attention_dropout: 0.0  # dropout on each attention layer's output
ffn_dropout: 0.0  # dropout on the feed-forward layer's hidden units

sparsity: 0.0  # the share of tiles that self-attention skips, by VSA; 0 is dense
# The step, or the fraction of the run, at which training reaches that. auto is 0.25, and 0 under DMD2.
sparsity_ramp: auto
sparse_gate: auto  # VSA's coarse branch, with a new linear in each block; auto has it under any sparsity

form: ???  # which kind of Wan nano imitates
layers: ???  # nano's size
heads: ???  # nano's size
head_dim: ???  # nano's size
ffn_dim: ???  # nano's size
