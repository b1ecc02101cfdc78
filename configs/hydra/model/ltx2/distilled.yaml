# Fine-tuning a distilled model, which samples in eight steps of its own with no guidance.
like: pretrained
validation: {steps: 8, guidance: 1.0, audio_guidance: null}
when:
  validation.steps=8: &its_own_steps
    validation:
      sigmas: [1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875]
      shift: 1.0
      last_sigma: null
  validation.steps=???: *its_own_steps
  # Plain flow matching would undo the guidance that is built in. A teacher's velocity has it already.
  method._target_=videodit.methods.FlowMatching and method.teacher_weight=0: {method: {guidance: 3.0}}
