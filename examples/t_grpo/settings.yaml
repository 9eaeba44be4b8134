rollout:
  samples: 12  # 8 on the video as it is, and 4 on shuffled frames
env:
  function: examples/t_grpo/t_grpo.py:env
objective:
  advantage: examples/t_grpo/t_grpo.py:advantage
  advantage_kwargs: {min_length: 320, max_length: 512}
