defaults:
  - none
  - _self_

_target_: videodit.lora.LoRA
rank: ???  # the rank of each update
alpha: null  # the update is alpha / rank times BA; null is the rank
targets: null  # which of the blocks' linears get a LoRA: a list such as [to_q,to_k], or a regular expression; null is their attention and FFN
also_train: ???  # the same for other parameters, which train whole; on nano with init_from, its input and output layers
base: auto  # how the frozen weights are held; auto is the compute dtype
rounding: auto  # under nvfp4_qat: after trains dense and then calibrates; beside trains next to a calibrated init_from's codes; merged is QAT of W + BA
init_from: []  # files to go on training, given as in `merge`
