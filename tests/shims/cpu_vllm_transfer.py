"""vLLM 0.24's KV connectors take its CPU cache for one that keeps all keys apart from all values."""


def install(connectors):
    if hasattr(getattr(connectors, "TransferTopology", None), "split_k_and_v"):
        connectors.TransferTopology.split_k_and_v = False
