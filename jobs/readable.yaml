launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# A slot-stack that learns five of the probes in minutes on two CPU cores, for `slotstack analyze`.

extends: tiny

model:
  width: 128
  layers: 3
  head_dim: 32

data:
  probe_rate: 0.1
  validation_tokens: 65_600
  mix_steps: 100

train:
  steps: 1200

optimizer:
  name: muon
  lr: 8e-3

validation:
  every_steps: 300

diagnostics:
  every_steps: 600

checkpoint:
  every_steps: 600

wandb:
  group: readable
# """
