"""What the stand-ins for an engine's GPU features did, for a test to check that they were in play."""

import json
import os
from pathlib import Path

FILE_NAME = "engine_events.jsonl"


def record(event, **fields):
    with Path(os.environ["TIM_TEST_FOLDER"], FILE_NAME).open("a") as file:
        file.write(json.dumps({"event": event, **fields}) + "\n")
