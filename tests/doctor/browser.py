"""Looks at a report in Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-sync",
    "--disable-component-update",
    "--allow-file-access-from-files",
    "--dump-dom",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


def inspect(report, expression):
    """The value of a JavaScript expression, which has the report's `page` and `all(selector)`."""
    # A page beside the report, since the report itself may run no script.
    inspector = report.with_name("inspector.html")
    inspector.write_text(f"""<iframe src="{report.name}" width="1100" height="800" onload="
const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
document.body.textContent = JSON.stringify({expression})"></iframe>""")
    chromium = shutil.which("chromium") or pytest.fail("this test needs chromium on PATH", pytrace=False)
    flags = [*_FLAGS, f"--user-data-dir={report.parent / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [chromium, *flags, inspector.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
