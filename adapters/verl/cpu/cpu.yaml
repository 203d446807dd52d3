# `+tim_platform=cpu`, with VERL_PLATFORM=cpu: the settings under which veRL runs on a CPU.
tim_platform: cpu
actor_rollout_ref:
  model:
    override_config: {attn_implementation: sdpa}
    use_remove_padding: false
    enable_gradient_checkpointing: false
  actor:
    strategy: fsdp2
    use_torch_compile: false
    ppo_micro_batch_size_per_gpu: 8
    fsdp_config: {use_torch_compile: false}
  ref:
    log_prob_micro_batch_size_per_gpu: ${actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu}
    fsdp_config: {use_torch_compile: false}
  rollout:
    name: tim
    tensor_model_parallel_size: 1
    log_prob_micro_batch_size_per_gpu: ${actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu}
    agent: {num_workers: 1}
data:
  dataloader_num_workers: 0
reward:
  num_workers: 1
trainer:
  device: cpu
  n_gpus_per_node: 1  # ranks
  logger: [console]
transfer_queue:
  backend:
    SimpleStorage: {num_data_storage_units: 1}
