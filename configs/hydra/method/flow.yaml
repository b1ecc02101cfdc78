# Flow matching.
_target_: videodit.methods.FlowMatching
shift: ???  # above 1 moves each draw to high noise, and `tokens` grows with the clip's tokens

timesteps: ???  # how sigma is drawn; stretched is LTX-2's way
logit_mean: 0.0  # for logit_normal
logit_std: 1.0  # for logit_normal
mode_scale: 1.29  # for mode: above 0 favours the middle, and below 0 the ends

window: [0.0, 1.0]  # draw only shifted sigmas inside it, where 1 is pure noise
bias: none  # which part of the sigmas is made more likely
bias_multiplier: 2.0  # how much more likely
bias_portion: 0.25  # the least noisy share of 0 to 1 for `earlier`, and the noisiest for `later`
bias_range: [0.0, 1.0]  # the part for bias=range

weighting: none  # how the loss is weighted by sigma
snr_gamma: 5.0  # the cap of min_snr

teacher_weight: 0.0  # from 0 to 1: the share of the target that is a frozen dense model's velocity; at 1, data.train may be prompts

# Keeps a LoRA from changing other prompts, at two more forward passes and one more backward pass.
preservation_weight: ???  # the preservation loss's weight; 0 is off, and the lora_* recipes use 1 with a trigger
preservation_prompts: ["", a person, an animal, a landscape, a street]  # each sample takes one

# Keeps the guidance that a distilled model has built in, at one more forward pass.
guidance: ???  # train towards u + this * (target - u), u being its velocity for no text; 1 is off, and distilled variants use 3
guidance_schedule: constant  # sigma lowers that guidance to 1 as the noise falls
