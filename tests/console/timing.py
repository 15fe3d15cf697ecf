"""timing.py LINK: for each line `ROUTE SELECTOR`, prints how many microseconds the console takes
from the start of loading that page until it has drawn such an element."""

import sys

from chromium import chromium

DRAWN = """async selector => {
    const frame = () => new Promise(requestAnimationFrame);
    while (!document.querySelector(selector)) await frame();
    await frame();
    await frame();
    return Math.round(1000 * performance.now());
}"""

with chromium() as browser:
    page = browser.new_context().new_page()
    page.goto(sys.argv[1])
    page.get_by_text("Sign out").wait_for()
    address = page.url.partition("#")[0]
    for line in sys.stdin:
        route, selector = line.split()
        page.goto("about:blank")
        page.goto(f"{address}#/{route}", wait_until="commit")
        print(page.evaluate(DRAWN, selector), flush=True)
