# longreach convert --config configs/convert/diffusion.yaml --out runs/diffusion
teacher: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
objective: diffusion
steps: 1200
model: {block_size: 4}
