# Every convenience of the format: named blocks, repeats, and dimensions that are left out.
version: 1
width: 64
define:
  scan: {mixer: mamba, ffn: mlp}
  local: {mixer: {kind: attention, window: 8, rope: true}, ffn: mlp}
blocks:
  - {repeat: 2, blocks: [scan, local]}
  - {use: scan, mixer: {export_memory: m}}
  - {mixer: {kind: attention, export_kv: global}}
  - {mixer: {kind: gmu, memory: m}}
  - {mixer: {kind: cross-attention, kv: global}}
  - {mixer: mamba2}
