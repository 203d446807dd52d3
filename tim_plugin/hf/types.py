"""transformers' classes, for annotations. The package is optional, and slow to import."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as ModelConfig
    from transformers import PreTrainedModel as Model
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:
    Model = ModelConfig = Tokenizer = object

__all__ = ["Model", "ModelConfig", "Tokenizer"]
