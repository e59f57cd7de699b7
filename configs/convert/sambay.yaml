# longreach convert --config configs/convert/sambay.yaml --data prose.jsonl --out runs/sambay
teacher: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
to: sambay
steps: 1500
model: {caches: 3, window: 512}
align: {share: 0.1, learning_rate: 4.0e-3}
optimizer: {learning_rate: 7.0e-4}
text: {tokens: 4000000, temperature: 1.0}
