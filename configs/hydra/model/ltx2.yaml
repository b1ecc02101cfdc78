_target_: videodit.models.ltx2.LTX2
family: ltx2
variant: null  # a file of defaults in model/ltx2; null goes by `pretrained`, and is `nano` without it
pretrained: null  # a diffusers folder or Hub id, or Lightricks' single file; null is the variant's
revision: null  # a branch, tag or commit of that Hub id
transformer: null  # a file, folder or export to use in place of its transformer
text_encoder: null  # a folder or Hub id for Gemma, which a single file lacks

audio: auto  # true trains it with the video, false isolates and freezes it, and auto goes by the data
cross_timestep: true  # modulate each branch by the other's sigma, as diffusers' pipelines do by default

layers: ???  # of nano
heads: ???  # of nano
head_dim: ???  # of nano
audio_head_dim: ???  # of nano
