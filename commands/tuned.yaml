# What commands 3 to 5 change in the published method. docs/benchmarks.md has the ablation behind it.
compress:
  gradients:
    factor_dtype: bfloat16
    error_decay: 0.5
  activations:
    tokens: text  # projecting the visual tokens is what loses accuracy on video
  anchor:
    rank: 16
