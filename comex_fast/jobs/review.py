"""`review`: serves the review page until it is stopped."""

import logging
import secrets
import threading
import webbrowser
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING

from comex_fast.errors import InputError, import_extra

if TYPE_CHECKING:
    from werkzeug.serving import BaseWSGIServer

LOOPBACK = "127.0.0.1"


def serve(path: Path, port: int, browser: bool) -> None:
    server, address = start_server(path, port)
    print(f"Reviewing {path} at {address} (Ctrl-C stops; every action is saved already)", flush=True)
    # Every account can read a browser's command line, so that names a private file which leads to the address.
    with (
        NamedTemporaryFile("w", prefix="open-review-", suffix=".html", dir=path.expanduser())
        if browser
        else nullcontext() as file
    ):
        if file:
            print(f'<!doctype html><meta http-equiv="refresh" content="0; url={address}">', file=file, flush=True)
            # A text browser would keep the terminal until it ends.
            threading.Thread(target=webbrowser.open, args=[Path(file.name).absolute().as_uri()], daemon=True).start()
        server.serve_forever()


def start_server(path: Path, port: int) -> "tuple[BaseWSGIServer, str]":
    """The server, which listens but does not answer yet, and the page's address."""
    import_extra("flask", "review")
    if not 0 <= port < 2**16:
        raise InputError(f"--port must be from 0 to 65535, not {port}")
    from werkzeug.serving import make_server

    from comex_fast.jobs.adding import locate
    from comex_fast.jobs.refine import open_review, refine
    from comex_fast.review.server import create_app

    review, secret = open_review(path), secrets.token_urlsafe(24)
    review.in_doubt()  # A malformed file is reported here, and the first request finds its work done.
    app = create_app(review, lambda progress: refine(path, progress=progress), partial(locate, path), secret)
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = make_server(LOOPBACK, port, app, threaded=True)
    return server, f"http://{LOOPBACK}:{server.server_port}/{secret}/"
