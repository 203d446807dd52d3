"""The mechanism. tests/engines/test_patches.py holds each real patch against its package and the docs."""

import ast
import functools
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import ray

from tim_adapters import patch as patches
from tim_adapters.patch import patch
from tim_adapters.versions import is_release
from tim_plugin import TimError

ROOT = Path(__file__).parents[2]


@pytest.fixture
def shop(monkeypatch):
    class Till:
        def total(self, price):
            return price

    monkeypatch.setitem(sys.modules, "shop", module := ModuleType("shop"))
    monkeypatch.setattr(patches, "DECLARED", [])
    monkeypatch.setattr(patches, "_installed", {})
    module.Till, module.LIMIT = Till, 3
    return module


def fee(target="shop:Till.total", expects=("price",)):
    return patch(target, expects)(lambda amount, original, *args: original(*args) + amount)


def test_installing_again_renews_the_state_even_under_another_wrapper(shop):
    ours = fee()
    assert patches.installed() == []
    ours.install(1)
    inner = shop.Till.total
    shop.Till.total = functools.wraps(inner)(lambda *args: 2 * inner(*args))
    ours.install(5)
    assert shop.Till().total(10) == 30 and patches.installed() == [ours]


def test_on_one_object_it_stands_outside_an_override_and_leaves_the_others(shop):
    class Sale(shop.Till):
        def total(self, cost):
            return super().total(cost) / 2

    fee().install(1, on=(till := Sale()))
    assert (till.total(10), Sale().total(10)) == (6, 5)


def test_an_uninstalled_patch_lets_calls_through_and_leaves_the_patches_around_it(shop):
    inner, outer, till = fee(), fee(), shop.Till()
    inner.uninstall(on=till)
    inner.install(1, on=till)
    outer.install(20, on=till)
    inner.uninstall(on=till)
    assert till.total(100) == 120
    inner.install(3, on=till)
    assert till.total(100) == 123


@pytest.mark.parametrize("on_object", [False, True])
def test_a_block_leaves_nothing_behind(shop, on_object):
    till, before = shop.Till(), shop.Till.total
    with pytest.raises(KeyError), fee().applied(1, on=till if on_object else None):
        assert till.total(10) == 11
        raise KeyError
    assert shop.Till.total is before and not vars(till)


def test_a_value_is_replaced(shop):
    patch("shop:LIMIT", None)(lambda limit: max(limit, 7)).install()
    assert shop.LIMIT == 7


@pytest.mark.parametrize(
    ("target", "expects", "message"),
    [
        ("shop:Till.total", ("price", "tax"), r"\(price, tax\), but it takes \(self, price\)"),
        ("shop:Till.sum", (), "no attribute 'sum'"),
        ("shop:Counter.total", (), "no attribute 'Counter'"),
        ("no_such_shop:total", (), "No module named"),
        ("shop:LIMIT", (), "not a callable"),
    ],
)
def test_a_target_that_is_not_as_expected_is_named_and_left_alone(shop, target, expects, message):
    with pytest.raises(TimError, match=f"{target}.*{message}"):
        fee(target, expects).install(1)
    assert shop.Till().total(10) == 10 and patches.installed() == []


def test_only_an_optional_patch_is_left_out_on_import(shop):
    fee("shop:Till.sum").install_on_import(optional=True)
    with pytest.raises(TimError):
        fee("shop:Till.sum").install_on_import()


def test_on_import_it_reaches_an_actor_class_that_ray_has_already_made(shop):
    @ray.remote
    class Branch(shop.Till):
        pass

    fee().install_on_import(1)
    assert Branch.__ray_metadata__.modified_class().total(10) == 11


def test_the_adapters_patch_in_no_other_way():
    for path in [*(ROOT / "adapters").rglob("*.py"), *(ROOT / "hydra_plugins").glob("*.py")]:
        tree = ast.parse(path.read_text())
        names = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        assert {name for name in names if name.startswith("wrapt.")} <= {"wrapt.register_post_import_hook"}, path
        assert "unittest" not in path.read_text() and not any(name.endswith(".__class__") for name in names), path


def test_with_no_tim_config_only_the_patches_that_pass_through_are_installed():
    code = (
        "import verl.trainer.ppo.v1, verl.trainer.ppo.ray_trainer, verl.workers.rollout.base;"
        "from tim_adapters.patch import installed; print(*(each.summary for each in installed()), sep='\\n')"
    )
    summaries = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert [summary.partition(":")[0] for summary in summaries] == ["Always"] * 4


def test_versions_compare_as_releases():
    assert all(is_release(each, "0.9.1") for each in ("0.9.1", "0.9.1+cu12", "0.9.1.post2"))
    assert not any(is_release(each, "0.9.1") for each in ("0.9.10", "0.9.1rc1", "0.9.1.dev0", "0.9.2", "main"))
    assert is_release("1.20.3", "1.20") and not is_release("1.21.0", "1.20")
