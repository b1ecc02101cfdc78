# FastVideo's recipe for Wan 2.1 T2V 1.3B, with FP4 attention, which it ran on four GPUs.
# `videodit plan`: 4 GPUs of 20 GiB, with FP4 linears too.
# Each list holds overrides. Add data.train: clips, or a file of prompts.
all:
  - seed=1000
  - model.variant=t2v-1.3b
  - precision=attn_qat
  - strategy=fsdp
  - data.frames=77
  - data.height=480
  - data.width=832
  - optim.betas=[0.9,0.999]
  - optim.weight_decay=0.01
  - optim.schedule=constant
  - optim.warmup_steps=0
  - checkpoint.every=500

finetune:
  - strategy.ulysses=-1  # all ranks share the one sample
  - data.global_batch_size=1
  - data.caption_dropout=0.1
  - optim.lr=1e-6
  - trainer.max_steps=4000
  - validation.every=500
  - validation.shift=1

dmd2:
  - data.global_batch_size=4
  - method.sigmas=[1,0.757,0.522]
  - method.rollout=data
  - method.student_every=5
  - method.guidance=3
  - method.shift=3
  - optim.lr=2e-6
  - trainer.max_steps=2000
  - validation.every=200
  - checkpoint.keep=3
