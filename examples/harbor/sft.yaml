# Teach the agent's format, in one pass over the rows of teach.py.
model:
  path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  trainable: text_model\.layers\.2\d\.  # the last 10 of 30 blocks

data:
  train: runs/harbor/data/train.jsonl
  image:
    max_pixels: 65536  # 256 x 256: 16 tokens

train:
  steps: 16
  prompts_per_step: 4
  lr: 3e-4
  warmup_steps: 2

run:
  project: harbor
  experiment: sft
