# Does dynamic mask attention recall better where attention fails?
#   longreach compare configs/findings/recall.yaml --out findings/recall --jobs 9
# Every model starts with attention over two tokens, which joins each value to its key. Two layers of
# attention take far more steps to find that for themselves, so their failure would say nothing of
# their capacity. The second layer is the mixer under test, with one head as wide as the model.
title: Associative recall at lengths to 2,048
task:
  name: mqar
  settings: {vocab_size: 8192, tokens_per_pair: 4}
  # Learning starts on short examples, but not the shortest, which positions alone can solve. Lengths
  # are mixed, since one beyond a model's capacity makes it forget. Under AdamW some seeds never start.
  curriculum:
    - [16, 32]
    - [32, 128]
    - [64, 256, 512]
    - &all [64, 256, 512, 1024, 2048]
    - *all
    - *all
  lengths: *all
  samples: 128
train:
  steps: 1500
  batch: {rows: 4, length: 2048}
  optimizer: {kind: muon, learning_rate: 0.012}
  schedule: {warmup: 0.03, decay: 0.3}
  checkpoint: {keep: 1}
arms:
  attention 16:
    arch:
      name: attention
      vocab_size: 8192
      width: 16
      blocks:
        - &join16 {mixer: {kind: attention, heads: 1, kv_heads: 1, head_dim: 16, rope: {}, window: 2}}
        - mixer: {kind: attention, heads: 1, kv_heads: 1, head_dim: 16, rope: {}}
  multiplicative mask 16:
    arch:
      name: multiplicative-mask
      vocab_size: 8192
      width: 16
      blocks:
        - *join16
        - mixer: {kind: dynamic-mask, heads: 1, kv_heads: 1, head_dim: 16, gate: multiplicative}
  additive mask 16:
    arch:
      name: additive-mask
      vocab_size: 8192
      width: 16
      blocks:
        - *join16
        - mixer: {kind: dynamic-mask, heads: 1, kv_heads: 1, head_dim: 16, gate: additive}
  attention 32:
    arch:
      name: attention
      vocab_size: 8192
      width: 32
      blocks:
        - &join32 {mixer: {kind: attention, heads: 1, kv_heads: 1, head_dim: 32, rope: {}, window: 2}}
        - mixer: {kind: attention, heads: 1, kv_heads: 1, head_dim: 32, rope: {}}
  multiplicative mask 32:
    arch:
      name: multiplicative-mask
      vocab_size: 8192
      width: 32
      blocks:
        - *join32
        - mixer: {kind: dynamic-mask, heads: 1, kv_heads: 1, head_dim: 32, gate: multiplicative}
  additive mask 32:
    arch:
      name: additive-mask
      vocab_size: 8192
      width: 32
      blocks:
        - *join32
        - mixer: {kind: dynamic-mask, heads: 1, kv_heads: 1, head_dim: 32, gate: additive}
  SSD 32:
    arch:
      name: ssd
      vocab_size: 8192
      width: 32
      blocks:
        - *join32
        - mixer: {kind: rotary-ssd, heads: 1, head_dim: 32, state: 128}
  Gated DeltaNet 32:
    arch:
      name: gated-deltanet
      vocab_size: 8192
      width: 32
      blocks:
        - *join32
        - mixer: {kind: gated-deltanet, heads: 1, key_heads: 1, key_dim: 128, value_dim: 32}
  SSD 64:
    optimizer: {learning_rate: 0.008}
    arch:
      name: ssd
      vocab_size: 8192
      width: 64
      blocks:
        - &join64 {mixer: {kind: attention, heads: 1, kv_heads: 1, head_dim: 64, rope: {}, window: 2}}
        - mixer: {kind: rotary-ssd, heads: 1, head_dim: 64, state: 128}
  Gated DeltaNet 64:
    optimizer: {learning_rate: 0.008}
    arch:
      name: gated-deltanet
      vocab_size: 8192
      width: 64
      blocks:
        - *join64
        - mixer: {kind: gated-deltanet, heads: 1, key_heads: 1, key_dim: 128, value_dim: 64}
  SSD 128:
    optimizer: {learning_rate: 0.006}
    arch:
      name: ssd
      vocab_size: 8192
      width: 128
      blocks:
        - &join128 {mixer: {kind: attention, heads: 1, kv_heads: 1, head_dim: 128, rope: {}, window: 2}}
        - mixer: {kind: rotary-ssd, heads: 1, head_dim: 128, state: 128}
  Gated DeltaNet 128:
    optimizer: {learning_rate: 0.006}
    arch:
      name: gated-deltanet
      vocab_size: 8192
      width: 128
      blocks:
        - *join128
        - mixer: {kind: gated-deltanet, heads: 1, key_heads: 1, key_dim: 128, value_dim: 128}
