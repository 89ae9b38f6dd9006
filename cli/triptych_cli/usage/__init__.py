"""`triptych usage`: the totals of usage logs. Its libraries load only when it runs."""

import argparse
import signal
import sys

from triptych_cli.usage.query import EARLIEST, KEYS, LATEST, Query, keys, moment
from triptych_common.errors import StartupError

_STDOUT = 1
_DAMAGED = 3  # The exit status when the totals are printed, but lack what could not be read.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The exit status is {_DAMAGED} if the totals leave out damaged lines."
    parser.add_argument(
        "logs", nargs="+", metavar="LOG", help="Usage logs, plain or gzipped, in any order. - is standard input."
    )
    parser.add_argument(
        "--by", type=keys, default=("tenant",), metavar="KEYS", help=f"Some of {','.join(KEYS)}. Default: tenant."
    )
    parser.add_argument(
        "--since", type=moment, default=EARLIEST, metavar="TIME", help="The period's start in UTC, such as 2027-01-01."
    )
    parser.add_argument(
        "--until", type=moment, default=LATEST, metavar="TIME", help="The period's end, which is not part of it."
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="Print a list of objects instead of a table.")
    formats.add_argument("--csv", action="store_true", help="Print CSV instead of a table.")


def run(arguments: argparse.Namespace) -> None:
    query = Query(arguments.by, arguments.since, arguments.until)
    from triptych_cli.usage import formats
    from triptych_cli.usage.billing import billed
    from triptych_cli.usage.logs import Logs
    from triptych_cli.usage.totals import Totals

    logs = Logs(arguments.logs, _report)
    totals = Totals(billed(logs), query)
    write = formats.write_json if arguments.json else formats.write_csv if arguments.csv else formats.write_table
    try:
        with open(_STDOUT, "w", encoding="utf-8", newline="", closefd=False) as output:
            write(totals, output)
    except BrokenPipeError:  # As under `head`.
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        raise StartupError(f"the totals cannot be written: {error.strerror}") from None
    if logs.num_damaged:
        _report(f"the totals leave out {logs.num_damaged:,} damaged line{'s' if logs.num_damaged > 1 else ''}")
        sys.exit(_DAMAGED)


def _report(message: str) -> None:
    print(f"triptych: {message}", file=sys.stderr)
