"""A contender's process: runs each call that arrives as a JSON line, and prints its result."""

import json
import os
import sys
from contextlib import redirect_stdout

import django
from django.utils.module_loading import import_string


def serve_calls():
    result_stream = sys.stdout
    with open(os.devnull, "w") as null_stream, redirect_stdout(null_stream):
        django.setup()
        for line in sys.stdin:
            function_name, arguments = json.loads(line)
            result = import_string(f"benchmarks.workloads.{function_name}")(*arguments)
            print(json.dumps(result), file=result_stream, flush=True)


if __name__ == "__main__":
    serve_calls()
