arch: null
size: null
depth: null
objective: ar
model: {}
init: /tmp/sample/base
tokenizer: null
seed: 0
steps: 2
data:
  field: null
  encoding: null
  exclude: null
  special_tokens: null
  loss_on: null
  path: /tmp/sample/text.jsonl
  weights: null
  validation: null
  held_out: 0.1
  max_tokens: null
batch:
  rows: 5
  length: 16
  micro_rows: 5
optimizer:
  kind: adamw
  learning_rate: 0.00209
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip: 1.0
  momentum: 0.95
  rate_scales: {}
schedule:
  warmup: 0.3
  decay: 1.0
  shape: linear
  floor: 0.0
diffusion:
  form: all-blocks
  mask_rates:
  - 0.0
  - 1.0
validation:
  every: 20
  tokens: 32
  final_tokens: 128
checkpoint:
  every: null
  minutes: 15.0
  keep: 2
system:
  device: cpu
  precision: fp32
  compile: false
  graphs: false
  recompute: false
  parallel: ddp
  deterministic: false
  timeout_minutes: 15.0
tensorboard: false
wandb: false
lora:
  rank: null
  alpha: 32.0
  targets:
  - blocks.*
  also_train: []
teacher:
  model: /tmp/sample/teacher
  match: logits
  share: 1.0
