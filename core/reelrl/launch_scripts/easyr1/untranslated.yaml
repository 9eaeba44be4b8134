# EasyR1's keys that no setting stands for, as of its version 0.3.3.dev0. In a key, * is any text, dots included.
# The first entry that matches counts, and a key that matches none is unsupported.

# These would change the result, unless they have one of the values.
- keys: worker.*.model.tokenizer_path worker.*.model.override_config*
  values: [null, {}]
  remedy: put it in the model's folder
- keys: worker.*.optim.strategy
  values: [adamw, adamw_bf16]
  remedy: the optimizer is torch's AdamW; set it to adamw
  reason: AdamW's weights and moments are always in float32, which changes only rounding
- keys: worker.rollout.dtype worker.*.fsdp.mp_param_dtype
  values: [bf16, bfloat16]
  remedy: passes run in bfloat16 or float32; drop the key, and set model.dtype in the result
- keys: worker.rollout.ignore_eos
  values: [false]
  remedy: a reply ends at its end token; turn it off
- keys: worker.rollout.val_override_config.top_k
  values: [-1, 0]
  remedy: validation has no top-k; set it to -1
- keys: worker.rollout.val_override_config
  values: [{}]
  remedy: give a mapping with temperature, top_p, n or max_tokens
- keys: worker.critic.optim.lr_warmup_* worker.critic.optim.lr_scheduler_type
  values: [0, constant, null]
  remedy: the critic's rate is constant; drop the key
- keys: trainer.load_checkpoint_path
  values: [null]
  remedy: EasyR1's checkpoints don't open here; merge one into a model, and start from that
- keys: trainer.val_only
  values: [false]
  remedy: drop the key, and run `reelrl eval`

# These change nothing that is learnt.
- keys: trainer.nnodes trainer.n_gpus_per_node
  reason: ranks come from torchrun, or from NNODES and NGPUS_PER_NODE
- keys: "*.micro_batch_size_per_device_for_* *.dynamic_batching data.val_batch_size"
  reason: micro-batches are cut by train.micro_batch_tokens, which changes only rounding
- keys: data.mini_rollout_batch_size
  reason: each round of sampling draws just as many prompts as the step still lacks
- keys: "*.ulysses_size"
  reason: the result is the same without it; to split samples as EasyR1 would, set parallel.sequence to that size
- keys: worker.*.strategy worker.*.fsdp.* worker.hybrid_engine
  reason: weights are sharded as parallel.backend says, and kept in float32, which changes only rounding
- keys: "*.padding_free *.use_torch_compile worker.*.offload.* *.enable_gradient_checkpointing"
  reason: it picks a kernel, or trades memory for time, as the model.* settings do here
- keys: >
    worker.rollout.limit_images worker.rollout.enforce_eager worker.rollout.enable_chunked_prefill
    worker.rollout.max_model_len worker.rollout.max_num_batched_tokens worker.rollout.disable_*
  reason: it tunes the server, whose own flags go in server.args
- keys: worker.rollout.seed
  reason: all randomness follows from train.seed
- keys: "*.trust_remote_code"
  reason: a model's own code is never run, so it has to be one that transformers knows
- keys: worker.reward.reward_type
  reason: the reward function's signature says how it is called
- keys: trainer.val_generations_to_log
  reason: each run records all its trajectories
- keys: trainer.val_before_train
  reason: a run with validation always validates before training
- keys: trainer.save_model_only
  reason: a checkpoint always holds all that a resume needs, and `reelrl export` makes a model of it
- keys: trainer.find_last_checkpoint
  reason: the same command always resumes; for a new start, change run.dir
- keys: trainer.ray_timeline worker.reward.num_cpus data.filter_overlong_prompts_workers
  reason: it sets up Ray or EasyR1's own workers
- keys: >
    *.optim.training_steps *.global_batch_size_per_device worker.actor.*_kl worker.actor.use_kl_loss worker.actor.kl_*
    worker.rollout.prompt_length worker.rollout.response_length worker.reward.reward_function_name
  reason: EasyR1 itself works it out from other keys
- keys: >
    algorithm.gamma algorithm.lam algorithm.kl_type algorithm.kl_horizon algorithm.kl_target worker.actor.tau_*
    *.optim.min_lr_ratio *.lora.alpha *.lora.target_modules *.lora.exclude_modules worker.reward.reward_function_kwargs*
    worker.reward.skip_special_tokens
  reason: it belongs to a method that this command does not use
