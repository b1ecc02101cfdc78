_target_: videodit.tasks.Pairs
loss_mask: false  # count the loss only where the sample's mask is white
source_dropout: 0.1  # the share of samples whose source is hidden, which guidance needs
flow_from: noise  # source starts the flow from the source's latents
source_noise: 0.5  # with flow_from=source, how much noise is added to them
