_target_: videodit.methods.FlowMatching
# Applied to each draw: above 1 favours high noise, and `tokens` grows with the clip's tokens.
shift: ???  # sampling has validation.shift

timesteps: ???  # uniform, logit_normal, mode, or stretched, which is LTX-2's
logit_mean: 0.0
logit_std: 1.0
mode_scale: 1.29  # above 0 favours the middle, and below 0 the ends

# These are of the shifted sigma, where 1 is pure noise.
window: [0.0, 1.0]  # draw only inside it
bias: none  # or earlier, later or range: make a part more likely
bias_multiplier: 2.0
bias_portion: 0.25  # the least noisy share of 0 to 1 for `earlier`, and the noisiest for `later`
bias_range: [0.0, 1.0]

weighting: none  # or midpoint or min_snr
snr_gamma: 5.0

teacher_weight: 0.0  # from 0 to 1: the share of the target that is a frozen dense model's velocity
