import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.fixtures.kernel_checks import CHECKS
from tim_plugin import TimError
from tim_plugin.exact import kernels
from tim_plugin.exact.backends import compiler, cpu
from tim_plugin.exact.spans import spans_from_mask

# The instructions that this processor has, and the narrower ones that other users' have.
BUILDS = {"native": compiler.instruction_flags(), "portable": []}
if "-mavx512f" in BUILDS["native"]:
    BUILDS["avx2"] = ["-mfma", "-mavx2"]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("dtype", kernels.DTYPES, ids=str)
@pytest.mark.parametrize(
    "build", [pytest.param(name, marks=[pytest.mark.slow] * (name != "native")) for name in BUILDS]
)
def test_cpu_kernels(build, dtype, check, monkeypatch):
    monkeypatch.setattr(cpu, "_library", lambda: compiler.library(*BUILDS[build]))
    check(dtype, "cpu")


def test_what_the_kernels_cannot_take_is_refused():
    x = torch.ones(2, 3)
    with pytest.raises(TimError, match=r"shaped \[2, 3\] by weights shaped \[3, 2\]"):
        kernels.linear(x, x.T)
    with pytest.raises(TimError, match=r"bias shaped \[3\]"):
        kernels.linear(x, x, x[0])
    with pytest.raises(TimError, match=r"got torch\.float64"):
        kernels.linear(x.double(), x.double())
    spans = spans_from_mask(1, 2, 2, lambda batch, head, query, key: key <= query)
    with pytest.raises(TimError, match="do not fit their mask"):  # the kernel would read past the keys
        kernels.attention(x[:, None], x[:1, None], x[:1, None], spans, 1.0)
    with pytest.raises(TimError, match="needs causal attention"):
        spans_from_mask(1, 2, 2, lambda batch, head, query, key: key >= 0)
    with pytest.raises(TimError, match="the model is on meta"):
        kernels.row_sum(x.to("meta"))


@pytest.mark.parametrize(
    "damage",
    [lambda whole: whole[: len(whole) // 2], lambda whole: whole[:4096].ljust(len(whole), b"\xcc")],
    ids=["truncated", "overwritten"],
)
def test_a_damaged_library_in_the_cache_is_built_again(damage, monkeypatch, tmp_path):
    """In another process, since loading such a file ends in a signal."""
    cached = Path(compiler.library(*BUILDS["native"])._name)
    copy = tmp_path / cached.relative_to(cached.parents[1])
    copy.parent.mkdir()
    copy.write_bytes(damage(cached.read_bytes()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    program = "import torch; from tim_plugin.exact import kernels; print(kernels.row_sum(torch.ones(1, 5)).item())"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "5.0\n"), result.stderr
    monkeypatch.setenv("CC", "false")  # the new one is kept
    assert compiler.library.__wrapped__(*BUILDS["native"]).tim_sum


@pytest.mark.parametrize(("command", "message"), [("no-such-cc", "Install gcc"), ("false", "cannot build")])
def test_a_missing_or_failing_compiler_is_named(command, message, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", command)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(TimError, match=message):
        compiler.library("-DUNBUILT")
    assert not list((tmp_path / "tim-plugin").iterdir())
