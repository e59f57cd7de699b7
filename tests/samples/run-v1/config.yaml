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
      out_bias: false
      differential: false
      kv_heads: 1
      head_dim: 4
      window: null
      rope: null
      export_kv: null
      export_memory: null
    ffn: null
  norm: rms
  norm_eps: 1.0e-05
  tie_embeddings: true
  learned_residual: false
  objective: ar
  block_size: 1
  parameterization:
    kind: sp
    base_width: 256
    base_depth: 8
    base_learning_rate: null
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
  path: fish.jsonl
  validation: null
  held_out: 0.05
  max_tokens: null
batch:
  rows: 2
  length: 8
  micro_rows: 2
optimizer:
  learning_rate: 0.014
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip: 1.0
schedule:
  warmup: 0.05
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
  tokens: 16
  final_tokens: 64
checkpoint:
  every: null
  minutes: 15.0
  keep: 2
system:
  device: cpu
  precision: fp32
  compile: false
  recompute: false
  parallel: ddp
  deterministic: false
tensorboard: false
