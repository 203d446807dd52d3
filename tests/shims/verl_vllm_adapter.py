"""veRL loads an adapter through a method that vLLM 0.36 has renamed."""


def install(utils):
    if hasattr(utils.WeightsMapper, "get_rename_mapper"):
        utils.WeightsMapper.get_unstacked_mapper = utils.WeightsMapper.get_rename_mapper
