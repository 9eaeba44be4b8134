# GRPO on the sample, sized for two CPU cores. `reelrl demo` runs these settings.
model:
  path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  freeze_vision: true
  trainable: \.layers\.  # the language model's 30 blocks

data:
  train: data/manifest.json
  val: data/manifest.json
  weights:  # the videos take longer to learn
    shapes/image: 1
    shapes/video: 2
  image:
    max_pixels: 65536  # 256 x 256: 16 tokens
  video:
    max_pixels: 16384  # 128 x 128: 4 tokens a frame
    max_frames: 3

reward:
  routes:
    shapes/*: choice

rollout:
  samples: 16
  max_new_tokens: 16  # room for a whole sentence, so that a reply ends by itself

train:
  steps: 20
  prompts_per_step: 6
  lr: 1.5e-5
  save_freq: 10
  test_freq: 20

compress:  # idle until a launch command turns them on; cluster.yaml has the full-size values
  activations:
    pp_size: 4
    rank: 144
  anchor:
    cadence: 4
    delay: 4
  merger:
    cadence: 4

eval:
  max_new_tokens: 16
