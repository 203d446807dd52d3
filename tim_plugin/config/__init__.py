"""The settings under `tim:`, and the recipes and plugins that supply them."""

from tim_plugin.config.schema import AgentConfig, TimConfig, parse_config

__all__ = ["AgentConfig", "TimConfig", "parse_config"]
