"""A webhook receiver. GET returns the count and the rate of the POSTs, and resets both."""

import sys
import time

from aiohttp import web

arrival_times = []


async def receive_webhook(request):
    await request.read()
    arrival_times.append(time.perf_counter())
    return web.Response(status=204)


async def report_rate(request):
    request_count = len(arrival_times)
    rate = 0
    if request_count > 1:
        rate = request_count / (arrival_times[-1] - arrival_times[0])
    arrival_times.clear()
    return web.json_response([request_count, rate])


app = web.Application()
app.add_routes([web.post("/", receive_webhook), web.get("/", report_rate)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, backlog=1024)
