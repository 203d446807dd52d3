"""Patches veRL's SGLang server so that it can read the routes that SGLang 0.5.14 returns.

Without a tokenizer, which is veRL's default, the server expects a tensor and gets base64 text. With one, it imports the
decoder from a module that SGLang has moved. Either way every request fails.
"""

import base64
import functools
import importlib.util
import sys
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
import torch

from tim_adapters.verl.compat import require_method

_OLD_MODULE = "sglang.srt.layers.moe.routed_experts_capturer"
_NEW_MODULE = "sglang.srt.state_capturer.routed_experts"


def install(server: Any) -> None:
    if not server.config.skip_tokenizer_init:
        if _OLD_MODULE not in sys.modules and importlib.util.find_spec(_OLD_MODULE) is None:
            sys.modules[_OLD_MODULE] = importlib.import_module(_NEW_MODULE)
        return
    generate = require_method(server.tokenizer_manager, "generate_request", "obj", "request")
    model = server.model_config.hf_config.get_text_config()

    @functools.wraps(generate)
    async def generate_request(obj: Any, request: Any = None) -> AsyncIterator[Any]:
        async for output in generate(obj, request):
            # veRL's own calls have no HTTP request. A client of the HTTP server still gets text.
            if request is None and isinstance(text := output["meta_info"].get("routed_experts"), str):
                routes = torch.tensor(np.frombuffer(base64.b64decode(text), dtype=np.int32))
                shape = (-1, model.num_hidden_layers, model.num_experts_per_tok)
                output["meta_info"]["routed_experts"] = routes.view(shape)
            yield output

    server.tokenizer_manager.generate_request = generate_request
