launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# The ZeroPoint paper's control: the same blocks with attention, and sinusoidal positions.

extends: zeropoint_char

model:
  mixer: attention
  positions: true
# """
