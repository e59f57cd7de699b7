# longreach convert --config configs/convert/diffusion.yaml --out runs/diffusion
teacher: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
objective: diffusion
steps: 1300
model: {block_size: 4}
batch: {rows: 32, length: 512}
optimizer: {learning_rate: 4.0e-4}
text: {tokens: 7000000, recall: 0.125}
