# A 9B Qwen model on 4 nodes of 8 GPUs with 80 GB. NOT RUN on GPUs: docs/models.md has its computed sizes.
# The launch commands use this file on GPUs, for any data but the sample.
model:
  freeze_vision: true
  activation_checkpointing: true
  offload_activations: true  # fits 108,000 tokens on any number of heads; parallel.sequence does so with less host memory

data:
  image:
    max_pixels: 1048576
  video:
    max_pixels: 131072
    max_frames: 32

rollout:
  samples: 16
  max_new_tokens: 2048
  batch_tokens: 131072

objective:
  clip_low: 0.2
  clip_high: 0.28

train:
  steps: 100
  prompts_per_step: 128
  mini_batch_prompts: 64  # two optimizer steps a step
  lr: 1.0e-6
  micro_batch_tokens: 16384
  logprob_chunk: 1024

compress:  # idle until a launch command turns them on; the projector keeps 5% of the width
  activations:
    pp_size: 8
  anchor:  # the method's authors saw it hold at 5, with a merge in every optimizer step, and collapse at 20
    cadence: 5
    delay: 5
  merger:
    cadence: 1
