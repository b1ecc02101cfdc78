_target_: videodit.tasks.TextToVideo
