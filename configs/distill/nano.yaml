# The small model on a CPU. It has no pretrained weights, so it first trains a teacher.
all:
  - data.demo_clips=6  # of one clip, a teacher makes a sharp sample in a single step
  - data.height=64
  - data.width=64
  - data.batch_size=4
  - validation.every=500
  - validation.clips=16
  - checkpoint.every=500

teacher:
  - precision=bf16
  - trainer.max_steps=3000

finetune:
  - precision=nvfp4_qat
  - precision.start=0
  - optim.lr=5e-4
  - trainer.max_steps=1000

dmd2:
  - precision=nvfp4_qat
