"""TRL's `GRPOTrainer`, with one more argument: `tim`."""

from tim_adapters.trl.trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]
