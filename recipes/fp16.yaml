# Both sides compute in float16, which has three more bits than bfloat16, and the trainer scales its loss.
fp16: true
