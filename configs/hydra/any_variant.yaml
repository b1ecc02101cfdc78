# What every variant starts from, a user's own too. See docs/extending.md for the form.
data: {buckets: {auto: false}, window: start}
model: {cross_timestep: gate}
method: {negative_prompt: ""}
validation: {negative_prompt: "", every_prompt: false}
when:
  validation.clips=???: {validation: {every_prompt: true}}
  model.pretrained!=None: {data: {window: all}}
  model.pretrained!=None and data.buckets.sizes=[] and data.buckets.frames=[]:
    data: {buckets: {auto: true}}
