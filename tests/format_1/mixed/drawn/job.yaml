run:
  dir: drawn
  seed: 0
  stop_at_step: 2
  time_limit_minutes:
  hang_minutes: 20
model:
  width: 8
  layers: 1
  head_dim: 8
  kind: slotstack
  head_norm: value
data:
  source: corpus
  column: text
  text_documents: passages
  tokenizer: bytes
  end_of_text:
  context: 32
  probe_rate: 0.04
  validation_tokens: 160
  validation_source:
  passes: 2
  mix_steps: 1
  outage_minutes: 30
train:
  steps: 16
  batch_tokens: 160
  micro_batch: auto
  precision: fp32
  compile: false
  recompute: false
  clip: 1.0
  skip_steps: []
optimizer:
  name: adamw
  lr: 0.005
  beta1: 0.9
  beta2: 0.95
  weight_decay: 0.1
  momentum: 0.95
  muon_lr_scale: 1
schedule:
  warmup_steps: 1
  decay_steps: 3
  decay: sqrt
  floor: 0
engine:
  name: ddp
  zero_stage: 1
  wire: fp32
validation:
  every_steps: 100
diagnostics:
  every_steps: 0
  sequences: 8
  spike_dumps: 20
checkpoint:
  every_steps: 100
  every_minutes: 10.0
  keep: 3
  milestone_steps: 10000
  outage_minutes: 10
wandb:
  mode: disabled
  project: slotstack
  entity:
  group: tiny
recorded:
  wandb_id: 908defe3b8a8465a
  parameters: 3288
  flops_per_token: 19200
  device: CPU
  ranks: 1
  precision: fp32
  micro_batch: 5
  passes_a_step: 1
  validation_hash: 688e9625ff7fc81c
  training_tokens: 2451
  unigram_val_loss: 2.8366648698397015
  source_fingerprint: 853f4e0253c9c802
  source_commit:
  tokenizer_fingerprint: bytes
  versions:
    python: 3.11.7
    slotstack: 0.1.0
    torch: 2.16.0
    deepspeed: 0.20.4
    tokenizers: 1.0.1
    numpy: 2.4.6
    pyarrow: 27.0.0
