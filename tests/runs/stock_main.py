"""veRL's launcher with the plugin kept out of every process. Only the CPU platform and its engine are loaded."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.modules["hydra_plugins"] = None

    from hydra import compose, initialize_config_module
    from hydra.core.config_store import ConfigStore
    from omegaconf import OmegaConf
    from verl.trainer import main_ppo

    from tim_adapters.verl.cpu import cluster

    settings = OmegaConf.load(Path(cluster.__file__).with_name("cpu.yaml"))
    ConfigStore.instance().store("cpu", settings, group="tim_platform", package="_global_")
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", sys.argv[1:])
    cluster.prepare_cluster(config)
    assert "tim_adapters.verl.plugin" not in sys.modules
    main_ppo.main(config)
else:
    from tim_adapters.verl.cpu.install import install
    from tim_adapters.verl.engines import built_in

    install()
    built_in.register()
