"""Reads one streamed reply, and writes to a file when each numbered chunk of it arrived."""

import json
import sys
import time
import urllib.request

url, model, result = sys.argv[1:]
body = {"model": model, "stream": True, "messages": [{"role": "user", "content": "Count."}]}
request = urllib.request.Request(
    f"{url}/chat/completions", json.dumps(body).encode(), {"content-type": "application/json"}
)
with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
    arrivals = [time.time_ns() for line in reply if b"chunk-" in line]
with open(result, "w") as file:
    json.dump(arrivals, file)
