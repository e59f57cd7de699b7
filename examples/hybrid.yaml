# A decoder-hybrid-decoder of our own: Mamba-2 below, one full attention, and only readers above.
define:
  scan: {mixer: mamba2, ffn: mlp}
  local: {mixer: {kind: attention, window: 64, rope: true}, ffn: mlp}
  recall: {mixer: {kind: gmu, memory: m, normalized: true}, ffn: mlp}
  reread: {mixer: {kind: cross-attention, kv: global}, ffn: mlp}

blocks:
  - {repeat: 2, blocks: [scan, local]}
  - {use: scan, mixer: {export_memory: m}}
  - {mixer: {kind: attention, export_kv: global}, ffn: mlp}
  - {repeat: 2, use: recall}
  - reread
