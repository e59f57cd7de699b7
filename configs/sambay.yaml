# SambaY's scaling recipe at depth 16: 1B parameters, 100B tokens in batches of 2^21, under µP++.
# For depth d, scale the steps by (d/16)^3 and keep the warm-up at 1B tokens. The learning rate
# follows from the depth and the batch. The authors used SlimPajama and Llama 2's tokenizer.
#   torchrun --nproc-per-node 8 -m longreach train configs/sambay.yaml --data DATA --out RUN
arch: sambay
depth: 16
tokenizer: bpe:32000
steps: 47684
batch: {rows: 512, length: 4096, micro_rows: 4}
optimizer: {betas: [0.9, 0.95], weight_decay: 0.1, clip: 1.0}
schedule: {warmup: 0.01, decay: 1.0, shape: linear, floor: 0.0}
system: {parallel: fsdp}
