# The shape of ibm-granite/granite-4.0-h-micro, for `longreach bench decode`.
width: 2048
vocab_size: 100352
embedding_multiplier: 12
residual_multiplier: 0.22
logit_multiplier: 0.125
define:
  mamba:
    mixer: {kind: mamba2, heads: 64, head_dim: 64, state: 128}
    ffn: {kind: mlp, hidden: 8192}
  attention:
    use: mamba
    mixer: {kind: attention, heads: 32, kv_heads: 8, head_dim: 64, scale: 0.015625, rope: false}
blocks:
  - repeat: 4
    blocks: [{repeat: 5, use: mamba}, attention, {repeat: 4, use: mamba}]
