_target_: videodit.tracking.Wandb
project: videodit  # of Weights & Biases
name: null  # null is the run folder's name
entity: null  # null is your default team
mode: null  # online, offline or disabled; null follows WANDB_MODE, and is online without it
