# longreach convert --config configs/convert/doge.yaml --data prose.jsonl --out runs/doge
teacher: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
to: doge
steps: 100
model: {keep_window: 256}
optimizer: {learning_rate: 1.0e-4}
text: {tokens: 450000, temperature: 1.0}
