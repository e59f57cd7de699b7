# longreach convert --config configs/convert/doge.yaml --data prose.txt --out runs/doge
teacher: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
to: doge
steps: 800
model: {keep_window: 256}
