_target_: videodit.tracking.TensorBoard
