# Block diffusion at the paper's size: 300B tokens in 4,096 rows of 1,024, for which the authors
# used Nemotron-CC. We could not find their optimiser settings, so these are DiffuMamba's. Scoring
# all blocks in one pass is ours; `form: single-frontier` is the paper's objective.
#   torchrun --nproc-per-node 8 -m longreach train configs/diffusion-hybrid.yaml --data DATA --out RUN
arch: diffusion-hybrid
size: 3b
model: {block_size: 32}
tokenizer: bpe:126463
steps: 71500
batch: {rows: 4096, length: 1024, micro_rows: 8}
optimizer: {learning_rate: 1.0e-4, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {warmup: 0.03, decay: 1.0, shape: cosine, floor: 0.01}
diffusion: {form: all-blocks}
system: {parallel: fsdp, recompute: true}
