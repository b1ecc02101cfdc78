# Lightning callbacks, run after the built-in metrics, validation and checkpoints.
# Turn one off with callbacks.NAME=null; add one with +callbacks.NAME._target_=module.Class.
export:
  _target_: videodit.training.callbacks.DiffusersExport
progress:
  _target_: videodit.training.callbacks.Progress
