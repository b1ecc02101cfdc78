_target_: videodit.models.wan.Wan
family: wan
pretrained: null  # a diffusers folder or Hub id
variant: null  # a file of defaults in model/wan: `pretrained` with the key above, or else `nano`

# The size of nano. A pretrained model brings its own.
layers: ???
heads: ???
head_dim: ???
ffn_dim: ???
