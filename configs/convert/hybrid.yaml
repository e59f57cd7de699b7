# longreach convert --config configs/convert/hybrid.yaml --data prose.txt --out runs/hybrid
teacher: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
to: hybrid
steps: 1500
model: {attention: 0.25}
