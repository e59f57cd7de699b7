# longreach convert --config configs/convert/sambay.yaml --data prose.txt --out runs/sambay
teacher: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
to: sambay
steps: 1500
model: {caches: 3, window: 128}
