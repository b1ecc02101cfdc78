# What every variant starts from, a user's own too. docs/extending.md explains the form.
data: {buckets: {auto: false}, window: start}
method: {negative_prompt: "", preservation_weight: 0.0}
adapter: {also_train: null}
model: {cross_timestep: gate}
validation: {negative_prompt: "", every_prompt: false, preview_share: null}
when:
  method._target_=videodit.methods.FlowMatching: {method: {guidance: 1.0}}
  validation.clips=???: {validation: {every_prompt: true}}
  model.pretrained!=null and validation.every=???: {validation: {preview_share: 0.1}}
  model.pretrained!=null: {data: {window: all}}
  model.pretrained!=null and data.buckets.sizes=[] and data.buckets.frames=[]:
    data: {buckets: {auto: true}}
