launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# A 24-layer slot-stack, the depth at which the card found training unstable.

extends: delta_48m

model:
  layers: 24

optimizer:
  lr: 4e-4

wandb:
  group: deep
# """
