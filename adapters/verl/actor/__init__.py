"""What runs in a training worker: the loss, and alignment under FSDP and Megatron."""
