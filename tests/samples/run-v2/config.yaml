arch:
  version: 1
  name: custom
  vocab_size: 257
  width: 4
  blocks:
  - mixer:
      kind: attention
      heads: 1
      bias: false
      output_gate: false
      scale: null
      kv_heads: 1
      head_dim: 4
      window: null
      sinks: 0
      qk_norm: false
      rope: null
      out_bias: false
      differential: false
      export_kv: null
      export_memory: null
    ffn: null
  norm: rms
  norm_eps: 1.0e-05
  tie_embeddings: true
  learned_residual: false
  embedding_multiplier: 1.0
  residual_multiplier: 1.0
  logit_multiplier: 1.0
  objective: ar
  block_size: 1
  parameterization:
    kind: sp
    base_width: 256
    base_depth: 8
    base_learning_rate: null
    deviation: null
    untied_deviation: null
size: null
depth: null
objective: ar
model: {}
init: null
tokenizer: bytes
seed: 0
steps: 2
data:
  field: null
  encoding: null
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
  kind: muon
  learning_rate: 0.05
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
  rank: 1
  alpha: 32.0
  targets:
  - blocks.*
  also_train:
  - norm.*
