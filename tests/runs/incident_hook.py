"""A user's `tim.on_incident`, which notes each call and then fails."""

import json
import os
from pathlib import Path


def note(incident):
    with Path(os.environ["TIM_TEST_FOLDER"], "incidents.jsonl").open("a") as file:
        print(json.dumps(incident), file=file)
    raise SystemExit("the pager is down")
