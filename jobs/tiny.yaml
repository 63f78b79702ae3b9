launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# The same recipe at a size for two CPU cores, with nothing to download.
#   torchrun --nproc-per-node 2 jobs/tiny.yaml [key=value ...]

extends: delta_236m

model:
  width: 96
  layers: 3
  head_dim: 24

data:
  source: python-stdlib
  tokenizer: bytes
  context: 160
  probe_rate: 0.04
  validation_tokens: 16_000
  passes: 4  # the standard library needs one; this lets a small corpus of your own stand in

train:
  steps: 400
  batch_tokens: 1920
  compile: false  # compiling would take longer than the run

optimizer:
  lr: 5e-3

engine:
  name: ddp

validation:
  every_steps: 100

diagnostics:
  every_steps: 100

checkpoint:
  every_steps: 100

wandb:
  group: tiny
# """
