"""veRL's main seeds Megatron's generators only on CUDA or an NPU, and no model is built without them."""


def install(utils):
    if hasattr(utils, "is_cuda_available"):
        utils.is_cuda_available = True
