_target_: hunyuan.Hunyuan
family: hunyuan  # this file's name, and the folder of its variants
variant: null  # a file in model/hunyuan; null is `nano`
pretrained: null

layers: ???  # each ??? is filled by the variant
heads: ???
head_dim: ???
