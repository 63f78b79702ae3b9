launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# The model card's recipe: 236M parameters on 10B tokens of FineWeb.
#   torchrun --nproc-per-node gpu jobs/delta_236m.yaml [key=value ...]
# The first and last lines make this file a Python program too, which is what torchrun runs.

run:
  seed: 0  # run.dir is runs/ and this file's name, unless it is set

model:
  kind: slotstack
  width: 1280
  layers: 10
  head_dim: 128

data:
  source: HuggingFaceFW/fineweb:sample-10BT@9bb295ddab0e05d785b879661af7260fed5140fc
  tokenizer: openai-community/gpt2
  context: 1024
  probe_rate: 0.002
  validation_tokens: 10_485_760

train:
  steps: 38_146
  batch_tokens: 262_144
  micro_batch: auto
  precision: auto
  compile: true
  clip: 1.0

optimizer:
  name: adamw
  lr: 4e-4

engine:
  name: deepspeed
  zero_stage: 1

validation:
  every_steps: 1000

diagnostics:
  every_steps: 1000

checkpoint:
  every_steps: 1000
  every_minutes: 10

wandb:
  mode: auto
  group: 236m  # shared with the baseline
# """
