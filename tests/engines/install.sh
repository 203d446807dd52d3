#!/usr/bin/env bash
# Usage: tests/engines/install.sh VENV [NAME ...]
#
# Installs lists from packages/ for these tests: by default, CI's engines and trainers. VENV already
# holds torch and `.[dev]`. The engines pin other versions of torch and transformers, so each list goes without its
# dependencies into VENV/engines/NAME, which only the tests put on the path.
# NAME.txt is for pip. NAME.git names a repository, a commit, and the folder to take from it.
set -euo pipefail

if [ $# -lt 1 ] || [ ! -x "$1/bin/python" ]; then
    echo "usage: $0 VENV [NAME ...]   (a virtual environment with torch and .[dev] installed)" >&2
    exit 2
fi
venv=$1
shift
[ $# -gt 0 ] || set -- serving vllm families megatron sglang torchao trl veomni vision
lists=$(dirname "$0")/packages

for name; do
    target=$venv/engines/$name list=$lists/$name.txt
    [ -e "$list" ] || list=$lists/$name.git
    # The copy of the list is written last, so an interrupted install starts again.
    cmp -s "$list" "$target/installed.txt" && continue
    echo "Installing $name into $target"
    rm -rf "$target"
    if [[ $list == *.git ]]; then
        read -r url commit folder <"$list"
        git init --quiet "$target"
        git -C "$target" fetch --quiet --depth 1 "$url" "$commit"
        git -C "$target" checkout --quiet FETCH_HEAD -- "$folder"
        rm -rf "$target/.git"
    else
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: \
            --ignore-requires-python --target "$target" --requirement "$list"
        rm -rf "$target/tests" # veRL's wheel has a package of this name, which would hide ours
    fi
    cp "$list" "$target/installed.txt"
done
