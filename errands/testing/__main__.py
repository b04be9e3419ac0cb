"""Serve a script until SIGINT or SIGTERM. The URL is printed to stdout, and GET /stats returns the counters."""

import signal
from argparse import ArgumentParser
from pkgutil import resolve_name

from errands.testing.model import ScriptedModel


def main() -> None:
    parser = ArgumentParser(prog="python -m errands.testing", description=__doc__)
    parser.add_argument("script", metavar="MODULE:SCRIPT")
    parser.add_argument("--port", type=int, default=0, metavar="N")
    parser.add_argument("--requests-per-second", type=float, metavar="N")
    parser.add_argument("--tokens-per-second", type=float, metavar="N")
    parser.add_argument("--lenient", dest="strict", action="store_false", help="skip request validation, for speed")
    options = vars(parser.parse_args())
    script_name = options.pop("script")
    try:
        script = resolve_name(script_name)
    except (ImportError, AttributeError, ValueError) as error:
        parser.error(f"cannot load the script {script_name!r}: {error}")
    shutdown_signals = {signal.SIGINT, signal.SIGTERM}
    # Block before the server thread starts, so that it inherits the mask and only `sigwait` receives the signals.
    signal.pthread_sigmask(signal.SIG_BLOCK, shutdown_signals)
    with ScriptedModel(script, keep=False, **options) as model:
        print(model.url, flush=True)
        signal.sigwait(shutdown_signals)


if __name__ == "__main__":
    main()
