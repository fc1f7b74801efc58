import argparse
import sys

from tests.chaos.auditing import REPAIR_VIOLATIONS
from tests.chaos.run import run_chaos
from tests.servers import MissingProgramError

parser = argparse.ArgumentParser(
    description="Run with the outbox on, and then with it off to show that the checker can fail."
)
parser.add_argument("--transactions", type=int, default=20_000)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--rounds", type=int, default=3, help="How often each fault is injected.")
parser.add_argument("--cluster", action="store_true", help="Use three brokers instead of one.")
options = parser.parse_args()

try:
    _, violations = run_chaos(
        options.transactions, options.seed, round_count=options.rounds, cluster=options.cluster
    )
    _, best_effort_violations = run_chaos(1000, options.seed, outbox=False)
except MissingProgramError as error:
    sys.exit(str(error))
if any(violations.values()):
    sys.exit("FAILED: a promise was broken.")
if not best_effort_violations["lost"]:
    sys.exit("FAILED: the checker saw no loss with the outbox off, so it proves nothing.")
if any(best_effort_violations[name] for name in REPAIR_VIOLATIONS):
    sys.exit("FAILED: the audit did not find and repair every loss.")
print("Passed.")
