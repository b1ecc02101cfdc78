_target_: videodit.tracking.Wandb
project: videodit
name: null  # the run folder's name
entity: null  # your default team
mode: null  # online, offline or disabled; null follows WANDB_MODE, and is online without it
