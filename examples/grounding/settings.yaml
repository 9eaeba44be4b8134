# GRPO with the built-in box reward, sized for one CPU core.
model:
  path: runs/grounding/start  # the export of the SFT run
  dtype: bfloat16
  trainable: text_model\.layers\.2\d\.self_attn  # the attention of the last 10 of 30 blocks

data:
  train: runs/grounding/data/train.jsonl
  val: runs/grounding/data/val.jsonl
  image:
    max_pixels: 65536  # 256 x 256: 16 tokens

reward:
  routes:
    shapes: box_iou

rollout:
  samples: 8
  temperature: 1.3  # so that a group still tries the corner that the model thinks unlikely
  max_new_tokens: 20

train:
  steps: 40
  prompts_per_step: 8
  lr: 2e-4
  warmup_steps: 3
  schedule: linear
  test_freq: 40
  save_freq: 40

run:
  project: grounding
  experiment: rl
