# longreach convert --config configs/convert/hybrid.yaml --data prose.jsonl --out runs/hybrid
teacher: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
to: hybrid
steps: 300
model: {attention: 0.25, window: 64}
optimizer: {learning_rate: 3.0e-4}
text: {tokens: 1000000, temperature: 1.0}
