_target_: videodit.tasks.TextToVideo
loss_mask: false  # count the loss only where the sample's mask is white
first_frame: ???  # the share of samples whose first frame is given clean, as in i2v
