# Lightning callbacks, beside the built-in ones for metrics and checkpoints.
# Turn one off with callbacks.NAME=null; add one with +callbacks.NAME._target_=module.Class.
export:
  _target_: videodit.training.callbacks.DiffusersExport
  whole_pipeline: true  # false leaves out the encoders, and an expert that did not train
  dtype: null  # its matrices' dtype, bf16 or fp32; null is bf16, and fp32 for nano or an fp32 run
  # More of `videodit export`'s, such as [nvfp4,comfyui], each in RUN/export-FORMAT. nvfp4 and
  # modelopt calibrate a dense run. null packs a QAT run's model.
  formats: null
  nearest: false  # only round a dense run to FP4, as --nearest does
progress:
  _target_: videodit.training.callbacks.Progress
