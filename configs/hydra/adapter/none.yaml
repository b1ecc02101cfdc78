_target_: videodit.lora.NoAdapter
# Files to add to the weights before training: a path, or a list of paths or {path, scale, expert}.
merge: []
