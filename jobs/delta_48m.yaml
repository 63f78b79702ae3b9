launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# The slot-stack at the size of the card's small trial: 49M parameters, here on 1B tokens.

extends: delta_236m

model:
  width: 512
  layers: 9

train:
  steps: 3815

optimizer:
  lr: 1e-3

wandb:
  group: 48m
# """
