# The small model with two experts and no CLIP, as Wan 2.2 A14B is.
like: nano
model: {boundary: 0.875}
when:
  task._target_=videodit.tasks.ImageToVideo: {model: {form: i2v, boundary: 0.9}}
  task._target_=videodit.tasks.FirstLastFrameToVideo: {model: {form: i2v, boundary: 0.9}}
