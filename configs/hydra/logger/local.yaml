_target_: videodit.tracking.Local
