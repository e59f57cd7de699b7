# SambaY's long-context recipe: 32k tokens a row, a window of 256 and tied embeddings. The paper's
# runs have 1B parameters and 40B tokens of ProLong; this size and batch are ours, for one GPU.
#   longreach train configs/sambay-32k.yaml --data DATA
arch: sambay
size: 320m
model: {window: 256, tie_embeddings: true}
tokenizer: bpe:32000
steps: 20000
batch: {rows: 8, length: 32768, micro_rows: 1}
schedule: {warmup: 0.025, decay: 1.0, shape: linear, floor: 0.0}
