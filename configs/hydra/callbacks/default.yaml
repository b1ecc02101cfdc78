# Lightning callbacks, run after the built-in metrics, validation and checkpoints.
# Turn one off with callbacks.NAME=null; add one with +callbacks.NAME._target_=module.Class.
export:
  _target_: videodit.training.callbacks.DiffusersExport
  whole_pipeline: true  # false leaves out the encoders, and an expert that did not train
  formats: []  # more of `videodit export`'s, such as [nvfp4,comfyui], each in RUN/export-FORMAT
progress:
  _target_: videodit.training.callbacks.Progress
