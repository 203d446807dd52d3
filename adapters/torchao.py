"""torchao's weight-only formats, through torchao's own quantiser."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tim_plugin import TimError
from tim_plugin.hf.quantization import Format

# Those that leave activations alone, and that restore a weight on any device.
_KNOWN = ("Int8WeightOnlyConfig", "IntxWeightOnlyConfig")
# A matrix that shows which weights share a scale: any usual group divides its width.
_PROBE = (2, 3072)


def read_format(path: str) -> Format:
    """Reads a file that holds torchao's `config_to_dict`, as vLLM reads it."""
    try:
        from torchao.core.config import config_from_dict

        settings = json.loads(Path(path).read_bytes())
        if settings["_type"] not in _KNOWN:
            raise TimError(f"torchao's {settings['_type']}: the plugin matches only {' and '.join(_KNOWN)}")
        config = config_from_dict(settings)
        rows, columns = _quantize(config, torch.ones(_PROBE, dtype=torch.bfloat16)).block_size
    except TimError:
        raise
    except Exception as error:  # torchao raises whatever its parser meets
        raise TimError(f"the torchao config {path}, which cannot be read here: {error!r}") from None
    if rows != 1:
        raise TimError("a torchao scale that spans outputs, and so the projections that vLLM fuses")
    columns = 0 if columns == _PROBE[1] else columns
    text = f"torchao's {settings['_type']}, a scale for each {f'{columns} inputs' if columns else 'row'}"
    return Format(text, 1, columns, functools.partial(_restore, json.dumps(settings)))


@functools.cache
def _config(settings: str) -> Any:
    from torchao.core.config import config_from_dict

    return config_from_dict(json.loads(settings))


def _restore(settings: str, weight: Tensor) -> Tensor:
    return _quantize(_config(settings), weight.flatten(0, -2)).dequantize().view(weight.shape)


def _quantize(config: Any, matrix: Tensor) -> Any:
    from torchao.quantization import quantize_

    layer = nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
    layer.weight = nn.Parameter(matrix, requires_grad=False)
    if hasattr(config, "set_inductor_config"):  # it would change the trainer's compiler and matmul settings
        config.set_inductor_config = False
    quantize_(nn.Sequential(layer), config)
    return layer.weight
