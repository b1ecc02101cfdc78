_target_: videodit.tasks.VACE
loss_mask: false  # count the loss only where the sample's mask is white
trains: ???  # whether only the control branch trains
masks: [inpaint, outpaint, extend]  # drawn for a sample with no control video, mask or reference
