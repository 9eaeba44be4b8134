# verl's keys that no setting stands for, as of its version 0.9.1. In a key, * is any text, dots included.
# The first entry that matches counts, and a key that matches none is unsupported.

# These would change the result, unless they have one of the values.
- keys: --config-name -cn
  values: [ppo_trainer, ppo_trainer.yaml, ppo_megatron_trainer, ppo_megatron_trainer.yaml]
  remedy: that file is not read; give its keys as arguments
- keys: --config-path -cp --config-dir -cd
  values: [config, ./config]
  remedy: that folder is not read; give its keys as arguments
- keys: >
    algorithm.use_pf_ppo *.qat.enable *.mtp.enable* distillation.enabled skip.*.enable *.enable_rollout_routing_replay
    *.rollout.ignore_eos *.actor.shuffle *.sync_refill_failed_groups
  values: [false]
  remedy: there is no such method here; turn it off
- keys: "*aux_loss* *z_loss* *_loss_coeff *.moe_router_bias_update_rate"
  values: [0, false, null]
  remedy: the mixture-of-experts router gets no loss or bias of its own here; set it to 0
- keys: "*.moe_router_load_balancing_type *.router_replay.mode"
  values: [none, disabled, null]
  remedy: experts are neither balanced nor replayed here; turn it off
- keys: "*reward_model.enable"
  values: [false, null]
  remedy: there are no reward models; serve it, and use reward.judge or reward.function
- keys: reward_model.reward_kwargs.max_resp_len
  reason: it belongs to a method that this command does not use
- keys: reward_model.reward_kwargs.*
  values: []
  remedy: it is for a reward manager of your own; give the function's in custom_reward_function.reward_kwargs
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
  remedy: code that is written for verl does not run here; drop the key if the run can do without it
- keys: "*.custom_chat_template"
  values: [null]
  remedy: save the template in a file, drop the key, and set model.chat_template in the result
- keys: data.mm_processor_kwargs*
  values: [null, {}]
  remedy: remove it, and set data.image.* and data.video.* in the result
- keys: data.tokenizer *.tokenizer_path *.hf_config_path *.override_config
  values: [null, {}]
  remedy: put it in the model's folder
- keys: "*.lora_adapter_path *.lora.adapter_path"
  values: [null]
  remedy: only actor_rollout_ref.model.lora_adapter_path is read; use that
- keys: "*.lora.rank"
  values: [0]
  remedy: use actor_rollout_ref.model.lora_rank
- keys: actor_rollout_ref.rollout.*quantization* *.engine_kwargs.*dtype *.rollout.mtp *.rollout.qat
  values: [null]
  remedy: servers get the trainer's weights as they are; remove it
- keys: >
    *.engine_kwargs.*generation_config* *.engine_kwargs.*hf_overrides* *.engine_kwargs.*override_args*
    *.engine_kwargs.*mm_processor_kwargs* *.engine_kwargs.*rope_*
  values: [null, {}]
  remedy: it would make the server's model differ from the trainer's; put it in the model's folder
- keys: actor_rollout_ref.rollout.dtype *.fsdp_config.dtype critic.fsdp.dtype *.megatron.dtype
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

# Megatron's overrides can change the model, so only those that are known to choose a kernel or a layout pass.
- keys: >
    *_config.recompute_* *_config.*_fusion *_config.attention_backend *_config.use_flash_attn *_config.use_fused_*
    *_config.use_*_gdn *_config.use_naive_l2norm *_config.persist_layer_norm *_transformer_config.*pipeline*
    *_transformer_config.*parallel* *_config.use_distributed_optimizer *_config.moe_grouped_gemm
    *_config.moe_token_dispatcher_type *_config.moe_enable_deepep *_config.moe_shared_expert_overlap
    *_config.moe_router_dtype
  reason: it picks one of Megatron's kernels or layouts, which changes only rounding
- keys: "*.override_transformer_config* *.override_mcore_model_config*"
  values: [null, {}]
  remedy: it may change the model, which is built from its own folder here; drop the key if it does not
- keys: "*.megatron.use_dist_checkpointing"
  values: [false]
  remedy: the weights come from model.path; drop the key if Megatron's checkpoint holds the same ones

# These change nothing that is learnt.
- keys: "*.fsdp_config.turbo_config.*"
  reason: it lays out FSDP Turbo's shards and picks its kernels, and parallel.* does that here
- keys: "*.lora.merge"
  reason: it says only how the adapters' weights reach the server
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
    *.tau_pos *.tau_neg *.policy_loss.clip_cov_* *.policy_loss.*kl_co* *.policy_loss.dro_beta *.optim.min_lr_ratio
    *.optim.lr_warmup_steps_ratio algorithm.kl_penalty algorithm.kl_ctrl.* algorithm.pf_ppo.* algorithm.gamma
    algorithm.lam algorithm.norm_adv_by_std_in_grpo algorithm.gdpo_* algorithm.rollout_correction.loss_type *.qat.*
    *.mtp.* *.router_replay.* *.lora.* *.lora_alpha *.target_modules *.exclude_modules distillation.* skip.*
    *reward_model.* *reward_kwargs.max_resp_len reward.reward_manager.module.* *sandbox_fusion.* data.custom_cls.name
    *.custom_async_server.name data.audio_key trainer.resume_from_path *.multi_turn.max_* *.multi_turn.*tool_*
    *.multi_turn.use_* *.multi_turn.tokenization_* *.multi_turn.format *.multi_turn.num_* *.multi_turn.interaction_*
  reason: it belongs to a method that this command does not use
