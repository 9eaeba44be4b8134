# verl's keys that no setting stands for, as of its version 0.9.1. In a key, * is any text, dots included.
# The first entry that matches counts, and a key that matches none is unsupported.

# These would change the result, unless they have one of the values.
- keys: --config-name -cn
  values: [ppo_trainer, ppo_trainer.yaml, ppo_megatron_trainer, ppo_megatron_trainer.yaml]
  remedy: that file is not read; give its keys as arguments
- keys: --config-path -cp --config-dir -cd
  values: [config, ./config]
  remedy: that folder is not read; give its keys as arguments
- keys: algorithm.use_kl_in_reward
  values: [false]
  remedy: KL can only be in the loss; use actor_rollout_ref.actor.use_kl_loss
- keys: >
    algorithm.use_pf_ppo *.qat.enable *.mtp.enable* distillation.enabled skip.*.enable *.enable_rollout_routing_replay
    *.bypass_mode *.rollout_is_batch_normalize *.rollout.ignore_eos *.actor.shuffle *.sync_refill_failed_groups
  values: [false]
  remedy: there is no such method here; turn it off
- keys: "*overlong_buffer*.enable"
  values: [false]
  remedy: put the length penalty in your reward function
- keys: "*reward_model.enable"
  values: [false, null]
  remedy: there are no reward models; serve it, and use reward.judge or reward.function
- keys: "*reward_manager reward.reward_manager.name"
  values: [naive, prime, dapo, null]
  remedy: a reward scores one reply at a time; give such a function in custom_reward_function
- keys: reward.reward_manager.source reward_model.reward_loop_source
  values: [register, null]
  remedy: give a reward function in its place
- keys: "*sandbox_fusion.url"
  values: [null]
  remedy: there is no sandbox; call it from your reward function
- keys: "*.multi_turn.enable"
  values: [false]
  remedy: verl's tool classes don't run here; turn it off, and set rollout.max_turns and tools.use in the result
- keys: "*.default_agent_loop"
  values: [single_turn_agent]
  remedy: agent loops don't run here; use tools.use or env.url
- keys: >
    *.agent_loop_config_path *.custom_async_server.path data.tool_config_path data.function_tool_path
    data.custom_cls.path *.external_lib trainer.checkpoint_callback_class *.custom_sampler.path
  values: [null]
  remedy: code that is written for verl does not run here; remove it
- keys: "*custom_reward_function.reward_kwargs*"
  values: [null, {}]
  remedy: a reward function gets only verl's four keywords; make the others its defaults
- keys: data.shuffle
  values: [true]
  remedy: rows are always shuffled; set it to True
- keys: data.train_max_samples data.val_max_samples
  values: [-1, null]
  remedy: all rows are used; cut the file
- keys: data.apply_chat_template_kwargs* *.custom_chat_template
  values: [null, {}]
  remedy: put the template in the model's folder, or enable_thinking in the rows
- keys: data.mm_processor_kwargs*
  values: [null, {}]
  remedy: remove it, and set data.image.* and data.video.* in the result
- keys: data.tokenizer *.tokenizer_path *.hf_config_path *.override_config
  values: [null, {}]
  remedy: put it in the model's folder
- keys: "*.lora_adapter_path *.lora.adapter_path"
  values: [null]
  remedy: merge the adapter into the model first
- keys: "*.lora.rank"
  values: [0]
  remedy: use actor_rollout_ref.model.lora_rank
- keys: actor_rollout_ref.rollout.*quantization* *.engine_kwargs.*dtype *.rollout.mtp *.rollout.qat
  values: [null]
  remedy: servers get the trainer's weights as they are; remove it
- keys: actor_rollout_ref.rollout.dtype *.fsdp_config.dtype critic.fsdp.dtype
  values: [bfloat16, bf16]
  remedy: passes run in bfloat16 or float32; remove it, and set model.dtype in the result
- keys: actor_rollout_ref.rollout.do_sample
  values: [true]
  remedy: training always samples; set it to True
- keys: "*.over_sample_rate"
  values: [0]
  remedy: no sample is abandoned; set it to 0
- keys: "*.logprobs_mode"
  values: [processed_logprobs]
  remedy: log-probs are taken after the temperature; remove it
- keys: "*.val_kwargs.top_k"
  values: [-1, 0]
  remedy: validation has no top-k; set it to -1
- keys: "*.rollout_rs"
  values: [null]
  remedy: no sample is rejected; set it to null
- keys: "*.loss_scale_factor"
  values: [null]
  remedy: the divisor is the longest reply that is allowed; set it to null
- keys: "*.optim.optimizer *.optim.optimizer_impl *.optim.override_optimizer_config*"
  values: [AdamW, adam, torch.optim, null]
  remedy: the optimizer is torch's AdamW; remove it
- keys: "*.optim.num_cycles"
  values: [0.5]
  remedy: a cosine falls once; remove it
- keys: critic.optim.lr_warmup_steps* critic.optim.lr_scheduler_type critic.optim.warmup_style
  values: [-1, 0, constant, null]
  remedy: the critic's rate is constant; remove it
- keys: trainer.v1.trainer_mode
  values: [sync]
  remedy: sampling and training take turns; set it to sync
- keys: trainer.resume_mode
  values: [auto]
  remedy: verl's checkpoints don't open here; merge one into a model, and start from that
- keys: trainer.val_only
  values: [false]
  remedy: remove it, and run `reelrl eval`

# These change nothing that is learnt.
- keys: >
    trainer.nnodes trainer.n_gpus_per_node trainer.device trainer.balance_batch *.rollout.nnodes
    *.rollout.n_gpus_per_node
  reason: ranks come from torchrun, or from NNODES and NGPUS_PER_NODE
- keys: >
    *micro_batch_size *micro_batch_size_per_gpu *use_dynamic_bsz *max_token_len_per_gpu data.val_batch_size
  reason: micro-batches are cut by train.micro_batch_tokens, which changes only rounding
- keys: data.gen_batch_size
  reason: each round of sampling draws just as many prompts as the step still lacks
- keys: "*ulysses_*"
  reason: the result is the same without it; to split samples as verl would, set parallel.sequence to that size
- keys: "*.strategy model_engine *.megatron.* *.fsdp_config.* critic.fsdp.* *.hybrid_engine *.nccl_timeout"
  reason: weights are sharded as parallel.backend says, which changes only rounding
- keys: >
    *use_remove_padding *use_liger *use_fused_kernels *.fused_kernel_options.* *use_torch_compile
    *.entropy_from_logits_* *.entropy_checkpointing *.pad_to_length *.tiled_mlp.* *.enable_activation_offload
    *.enable_gradient_checkpointing *.use_shm *.use_prefix_grouper *.override_config.*attn_implementation
  reason: it picks a kernel, or trades memory for time, as the model.* settings do here
- keys: >
    *.rollout.mode *.enforce_eager *.cudagraph_* *.free_cache_engine *.rollout.*_parallel_size *.rollout.max_num_*
    *.max_model_len *.enable_chunked_prefill *.enable_prefix_caching *.scheduling_policy *.load_format
    *.layered_summon *.disable_log_stats *.multi_stage_wake_up *.engine_kwargs* *.checkpoint_engine.*
    *.update_weights_* *.skip_tokenizer_init *.limit_images *.disaggregation.* *.router_config_path *.full_determinism
  reason: it tunes the server, whose own flags go in server.args
- keys: >
    *profile* *.trace.* *.prometheus.* *.calculate_* *.moe_load_balance_* trainer.log_val_generations
    trainer.*_data_dir
  reason: each run records its own metrics, trajectories and log-prob gap
- keys: "*.checkpoint.* trainer.max_critic_ckpt_to_keep trainer.del_local_ckpt_after_load trainer.esi_redundant_time"
  reason: a checkpoint always holds all that a resume needs, and `reelrl export` makes a model of it
- keys: trainer.checkpoint_r2_* trainer.default_hdfs_dir
  reason: checkpoints are copied elsewhere only once you set mirror.url, and for R2 mirror.endpoint
- keys: trainer.val_before_train
  reason: a run with validation always validates before training
- keys: "*.seed *.data_loader_seed data.validation_shuffle"
  reason: all randomness follows from train.seed
- keys: >
    ray_kwargs.* ray_init.* hydra.* transfer_queue.* trainer.ray_* trainer.use_v1 trainer.use_legacy_worker_impl
    trainer.v1.* *num_workers data.filter_overlong_prompts_workers data.return_* *.rollout_n
    *.optim.total_training_steps reward_model.launch_reward_fn_async
  reason: it sets up Ray, Hydra or verl's own workers
- keys: "*.trust_remote_code"
  reason: a model's own code is never run, so it has to be one that transformers knows
- keys: "*.val_kwargs.do_sample"
  reason: verl itself goes by val_kwargs.temperature alone
- keys: "*.zero_indexed_step"
  reason: a warm-up's first step always has a rate above 0
- keys: data.truncation
  reason: prompts that are too long are filtered out
- keys: >
    *.actor.tau_* *.policy_loss.clip_cov_* *.policy_loss.*kl_co* *.policy_loss.dro_beta *.optim.min_lr_ratio
    *.optim.lr_warmup_steps_ratio algorithm.kl_penalty algorithm.kl_ctrl.* algorithm.pf_ppo.* algorithm.gamma
    algorithm.lam algorithm.norm_adv_by_std_in_grpo *.rollout_is_threshold *.rollout_rs_threshold
    *.rollout_correction.loss_type *.qat.* *.mtp.* *.lora.* *.lora_alpha *.target_modules
    *.exclude_modules distillation.* skip.* *reward_model.* *overlong_buffer* *reward_kwargs.max_resp_len
    reward.reward_manager.module.* *sandbox_fusion.* *custom_reward_function.name data.custom_cls.name
    *.custom_async_server.name data.audio_key trainer.resume_from_path *.multi_turn.max_* *.multi_turn.*tool_*
    *.multi_turn.use_* *.multi_turn.tokenization_* *.multi_turn.format *.multi_turn.num_* *.multi_turn.interaction_*
  reason: it belongs to a method that this command does not use
