run:
  dir: run
  seed: 0
  stop_at_step: 3
  time_limit_minutes:
  hang_minutes: 20
model:
  kind: slotstack
  width: 4
  layers: 2
  head_dim: 2
  head_norm: value
data:
  source: corpus.jsonl
  column: text
  text_documents: passages
  tokenizer: bytes
  end_of_text:
  context: 32
  probe_rate: 0.04
  validation_tokens: 64
  passes: 4
  outage_minutes: 30
train:
  steps: 6
  batch_tokens: 224
  micro_batch: 2
  precision: fp32
  compile: false
  clip: 1.0
optimizer:
  name: adamw
  lr: 0.005
  beta1: 0.9
  beta2: 0.95
  weight_decay: 0.1
schedule:
  warmup_steps: 2
  decay_steps: 1
engine:
  name: ddp
  zero_stage: 1
validation:
  every_steps: 5
checkpoint:
  every_steps: 5
  every_minutes: 10.0
  keep: 3
  milestone_steps: 10000
  outage_minutes: 10
wandb:
  mode: disabled
  project: slotstack
  entity:
  group:
recorded:
  wandb_id: a15966b3c2d94a3c
  parameters: 1832
  flops_per_token: 10464
  device: CPU
  ranks: 1
  precision: fp32
  micro_batch: 2
  passes_a_step: 4
  validation_hash: d393ec7a17ffc50f
  training_tokens: 5437
  unigram_val_loss: 2.8049142542374446
  source_fingerprint: b1ee10600d20c992
  source_commit:
  tokenizer_fingerprint: bytes
  versions:
    python: 3.11.7
    slotstack: 0.1.0
    torch: 2.13.0+cpu
    deepspeed: 0.20.4
    tokenizers: 1.0.1
    numpy: 2.4.6
    pyarrow: 27.0.0
