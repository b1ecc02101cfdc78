_target_: videodit.tracking.Wandb
project: videodit  # the Weights & Biases project
name: null  # null is the run folder's name
entity: null  # null is your default team
mode: null  # null follows WANDB_MODE, and is online without it
