# Few-step distillation. The `roles` section sets the teacher and the critic.
_target_: videodit.methods.DMD2
sigmas: [1.0, 0.757, 0.522]  # where the student's steps start; no shift is applied to them
rollout: ???  # the student's input: data is noised clips, and simulate its own earlier steps
student_every: ???  # the critic updates at every step, and the student at every this many

guidance: ???  # the teacher's, which the student takes on; 1 is off
audio_guidance: null  # the sound's guidance; null is the same
negative_prompt: ???  # what the teacher's guidance steers away from

shift: ???  # shifts the sigma at which teacher and critic see a sample
clamp: ???  # the bounds of that sigma

# Defaults for other groups' keys, ahead of the model variant's.
implies:
  precision: {start: 0, damping: 0.0}
  task: {first_frame: 0.0}
  validation:
    solver: renoise
    sigmas: ${method.sigmas}
    steps: ${videodit.count:${method.sigmas}}
    shift: 1.0
    last_sigma: null
    guidance: 1.0
    guidance_2: null
    audio_guidance: null
    loss_clips: 0  # a few-step model is no longer meant to fit the flow
