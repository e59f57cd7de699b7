# Cheems at 320M. We could not find the paper's own hyperparameters, so these are the ones that its
# authors later published for Doge-320M.
#   torchrun --nproc-per-node 8 -m longreach train configs/cheems.yaml --data DATA --out RUN
arch: cheems
size: 320m
tokenizer: bpe:32768
steps: 32000
batch: {rows: 1024, length: 2048, micro_rows: 8}
optimizer: {learning_rate: 2.0e-3, betas: [0.9, 0.95], weight_decay: 0.01, clip: 1.0}
schedule: {warmup: 0.1, decay: 0.1, shape: linear, floor: 0.0}
