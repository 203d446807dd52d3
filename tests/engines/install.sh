#!/usr/bin/env bash
# Usage: tests/engines/install.sh VENV
#
# Installs vLLM, SGLang, Megatron-Core and TRL for these tests. VENV already holds torch and `.[dev]`.
# The engines pin other versions of torch and transformers, so each goes without its dependencies into
# VENV/engines/NAME, which only the tests put on the path.
set -euo pipefail

if [ $# -ne 1 ] || [ ! -x "$1/bin/python" ]; then
    echo "usage: $0 VENV   (a virtual environment with torch and .[dev] installed)" >&2
    exit 2
fi
venv=$1
lists=$(dirname "$0")/packages

for name in serving vllm megatron sglang trl veomni; do
    target=$venv/engines/$name
    # The copy of the list is written last, so an interrupted install starts again.
    cmp -s "$lists/$name.txt" "$target/installed.txt" && continue
    echo "Installing $name into $target"
    rm -rf "$target"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: \
        --ignore-requires-python --target "$target" --requirement "$lists/$name.txt"
    cp "$lists/$name.txt" "$target/installed.txt"
done
