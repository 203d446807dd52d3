# For MoE models: the routers' logits are float32 on both sides.
fp32_router: true
