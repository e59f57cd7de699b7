# The recipe that the authors published for Doge-320M, which they trained on SmolLM-Corpus.
#   torchrun --nproc-per-node 8 -m longreach train configs/doge.yaml --data DATA --out RUN
arch: doge
size: 320m
tokenizer: bpe:32768
steps: 32000
batch: {rows: 1024, length: 2048, micro_rows: 8}
optimizer: {learning_rate: 2.0e-3, betas: [0.9, 0.95], weight_decay: 0.01, clip: 1.0}
schedule: {warmup: 0.1, decay: 0.1, shape: linear, floor: 0.0}
