_target_: videodit.models.ltx2.LTX2
family: ltx2
variant: null  # a file of defaults in model/ltx2; null goes by `pretrained`, and is `nano` without it
pretrained: null  # a diffusers folder or Hub id, or Lightricks' single file or 2.5's folder; null is the variant's
revision: null  # a branch, tag or commit of that Hub id
transformer: null  # a file, folder or export to use in place of its transformer
text_encoder: null  # a folder or Hub id for Gemma, which a single file lacks; or 2.5's file of it
vae: null  # a file or folder to use in place of its video VAE
audio_vae: null  # the same for its audio VAE and vocoder

audio: auto  # true trains the sound with the video, false freezes it, and auto goes by the data
# Where sound and video attend to each other, what goes by the other's sigma: the gate, as in Lightricks'
# code; or all or nothing, true or false, which are diffusers' two rules
cross_timestep: ???

layers: ???  # nano's size
heads: ???  # nano's size
head_dim: ???  # nano's size
audio_head_dim: ???  # nano's size
