"""Writes the tables of docs/support.md from pytest's reports: python -m tests.support_table REPORT.xml ...

Where a test is in several reports, the last one counts.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tabulate import tabulate

from tests.launcher import ROOT
from tests.runs.versions import VERL

PAGE, LISTS = ROOT / "docs" / "support.md", ROOT / "tests" / "engines" / "packages"
MARK = "<!-- `make sweep` writes all below this line. -->\n"
# A column, and the test whose parameter is the version of veRL.
COLUMNS = {
    "the demo": "test_the_demo_trains_with_every_feature",
    "DAPO": "test_dapo",
    "one step off": "test_one_step_off",
    "fully async": "test_fully_async",
    "`compose`": "test_compose_with_a_ray_of_its_own",
    "vLLM, FSDP": "test_vllm_and_fsdp",
    "vLLM, Megatron": "test_vllm_and_megatron",
}
ENGINES = ("vllm", "sglang", "megatron", "trl")


class Test(NamedTuple):
    file: str
    name: str
    case: str


def read(reports):
    """Whether each test that ran has passed. The check of signatures runs nothing of a package."""
    results = {}
    for report in reports:
        for node in ElementTree.parse(report).iter("testcase"):
            name, _, case = node.get("name").removesuffix("]").partition("[")
            outcomes = {child.tag for child in node}
            if "skipped" not in outcomes and not node.get("classname").endswith("test_patches"):
                results[Test(node.get("classname"), name, case)] = not outcomes & {"failure", "error"}
    return results


def verdict(passes):
    if not passes:
        return "read, not run"
    return "runs" if all(passes) else "**fails**"


def verl_rows(results):
    for version in VERL:
        ran = [(test.name, passed) for test, passed in results.items() if test.case == version]
        label = f"main, at {(LISTS / 'verl-main.git').read_text().split()[1][:9]}" if version == "main" else version
        yield [label, *(verdict([passed for name, passed in ran if name == each]) for each in COLUMNS.values())]


def engine_rows(results):
    lists = {path.stem: path for path in sorted(LISTS.glob("*.txt")) if path.stem.partition("-")[0] in ENGINES}

    def used_by(test):
        """A case names its list. Otherwise, the test's file names the package, and the list is CI's."""
        named = [name for name in lists if name in test.case] or [name for name in lists if name in test.file]
        return [name for name in named if not any(other.startswith(f"{name}-") for other in named)]

    for name, path in lists.items():
        package, version = re.search(rf"(?m)^({name.partition('-')[0]}\S*)==(\S+)", path.read_text()).groups()
        passes = [passed for test, passed in results.items() if "engines" in test.file and name in used_by(test)]
        yield [package, version, verdict(passes), f"{sum(passes)} of {len(passes)}" if passes else ""]


def tables(results):
    verl = tabulate(verl_rows(results), ["veRL", *COLUMNS], "github", disable_numparse=True)
    engines = tabulate(
        engine_rows(results), ["package", "version", "", "tests passed"], "github", disable_numparse=True
    )
    return f"\n{verl}\n\n{engines}\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables(read(map(Path, sys.argv[1:]))))
