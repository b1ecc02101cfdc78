_target_: videodit.parallel.SingleDevice
