# GRPO on the sample, sized for two CPU cores. `reelrl demo` runs these settings.
model:
  path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  freeze_vision: true
  trainable: text_model\.layers\.  # the language model's 30 blocks

data:
  train: data/manifest.json
  val: data/manifest.json
  image:
    max_pixels: 65536  # 256 x 256: 16 tokens
  video:
    max_pixels: 16384  # 128 x 128: 4 tokens a frame
    fps: 1
    max_frames: 4

reward:
  routes:
    shapes/*: choice

rollout:
  samples: 8
  max_new_tokens: 4

train:
  steps: 20
  prompts_per_step: 8
  lr: 1.5e-5
  save_freq: 10
  test_freq: 20

eval:
  max_new_tokens: 32  # room for a whole sentence, so that the untrained model loses nothing to its wordiness
