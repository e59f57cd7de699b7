# Does dynamic mask attention recall better than attention, and than SSD?
#   longreach compare configs/findings/recall.yaml --out findings/recall --jobs 15
title: Associative recall in two layers
task: {name: mqar, settings: {pairs: 8, vocab_size: 64}, samples: 512}
learning_rates: [0.0007, 0.002, 0.006]
widen: 0
train:
  steps: 2000
  batch: {rows: 64, length: 32}
  schedule: {warmup: 0.05, decay: 0.3}
  checkpoint: {keep: 1}
arms:
  attention:
    arch:
      name: attention
      vocab_size: 257
      width: 64
      blocks:
        - &attention
          mixer: {kind: attention, heads: 1, kv_heads: 1, head_dim: 64, rope: {}}
          ffn: &mlp {kind: mlp, hidden: 128}
        - *attention
  multiplicative mask:
    arch:
      name: multiplicative-mask
      vocab_size: 257
      width: 64
      blocks:
        - &masked
          mixer: {kind: dynamic-mask, heads: 1, kv_heads: 1, head_dim: 64}
          ffn: *mlp
        - *masked
  additive mask:
    arch:
      name: additive-mask
      vocab_size: 257
      width: 64
      blocks:
        - &additive
          mixer: {kind: dynamic-mask, heads: 1, kv_heads: 1, head_dim: 64, gate: additive}
          ffn: *mlp
        - *additive
  SSD:
    arch:
      name: rotary-ssd
      vocab_size: 257
      width: 64
      blocks:
        - &ssd
          mixer: {kind: rotary-ssd, heads: 1, head_dim: 64, state: 64}
          ffn: *mlp
        - *ssd
  SSD with convolution:
    arch:
      name: convolved-ssd
      vocab_size: 257
      width: 64
      blocks:
        - &convolved
          mixer: {kind: rotary-ssd, heads: 1, head_dim: 64, state: 64, rope: null, conv: 4}
          ffn: *mlp
        - *convolved
