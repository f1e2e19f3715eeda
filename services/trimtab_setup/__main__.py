"""trimtab-setup. Every step is safe to repeat, and keeps the secrets that it finds."""

import argparse
import asyncio
import sys
from pathlib import Path

from trimtab_core.errors import InvalidInputError, TrimtabError
from trimtab_core.files import read_secret
from trimtab_setup import secret_files


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trimtab-setup", description="Prepares an installation's secrets and logins."
    )
    steps = parser.add_subparsers(dest="step", required=True)
    volumes = steps.add_parser("volumes", help="Make the secrets in compose's volumes.")
    volumes.add_argument("folder", type=Path, help="Holds secrets/, nats/ and reader/.")
    secret = steps.add_parser("secret", help="Fill in a Kubernetes Secret.")
    secret.add_argument("namespace")
    secret.add_argument("name")
    secret.add_argument(
        "--webhook", default="", help="The MutatingWebhookConfiguration to give its certificate."
    )
    files = steps.add_parser("pod-files", help="Gather what an annotated pod is given.")
    files.add_argument("folder", type=Path, help="A folder to make.")
    files.add_argument("shell", type=Path, help="A statically linked BusyBox.")
    login = steps.add_parser(
        "mongodb", help="Give a new MongoDB its user. Must run on the server's own loopback."
    )
    login.add_argument("url_file", type=Path, help="A file with the services' connection string.")
    return parser


def _run(options: argparse.Namespace) -> None:
    """Each step imports its own driver, so that none waits for another's to load."""
    if options.step == "volumes":
        secret_files.fill_volumes(options.folder)
    elif options.step == "secret":
        from trimtab_setup.kubernetes_secret import fill_secret

        asyncio.run(fill_secret(options.namespace, options.name, options.webhook))
    elif options.step == "pod-files":
        from trimtab_setup.pod_files import gather

        gather(options.folder, options.shell)
    else:
        from trimtab_setup.mongodb import ensure_user

        ensure_user(read_secret(options.url_file, "url_file"))


def main() -> None:
    try:
        _run(_parser().parse_args())
    except (TrimtabError, OSError) as error:
        print(f"trimtab-setup: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)


if __name__ == "__main__":
    main()
