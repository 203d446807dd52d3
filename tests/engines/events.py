"""What an engine did on a stack that is like a GPU's."""

import json

from tests.shims.engine_events import FILE_NAME


def events(folder, name):
    """Each is a dict. A `forward` has a `kind`, a `sleep` has `held` and `freed` bytes, and a `wake` has a `tag`."""
    records = map(json.loads, (folder / FILE_NAME).read_text().splitlines())
    return [record for record in records if record["event"] == name]
