"""Reads one streamed reply, and writes to a file when each numbered chunk of it arrived."""

import json
import re
import sys
import time
import urllib.request

url, body, result = sys.argv[1:]
headers = {"content-type": "application/json", "anthropic-version": "2023-06-01"}
request = urllib.request.Request(url, body.encode(), headers)
# Some formats repeat a chunk when its block ends.
arrivals: dict[bytes, int] = {}
with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
    for line in reply:
        if chunk := re.search(rb"chunk-\d+", line):
            arrivals.setdefault(chunk[0], time.time_ns())
with open(result, "w") as file:
    json.dump(list(arrivals.values()), file)
