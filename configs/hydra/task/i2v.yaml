_target_: videodit.tasks.ImageToVideo
loss_mask: false  # count the loss only where the sample's mask is white
