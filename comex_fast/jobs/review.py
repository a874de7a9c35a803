"""`review`: serves the review page until it is stopped."""

import logging
import threading
import webbrowser
from pathlib import Path

from comex_fast.errors import InputError, import_extra

LOOPBACK = "127.0.0.1"


def serve(path: Path, port: int, browser: bool) -> None:
    import_extra("flask", "review")
    if not 0 <= port < 2**16:
        raise InputError(f"--port must be from 0 to 65535, not {port}")
    from werkzeug.serving import make_server

    from comex_fast.jobs.refine import open_review, refine
    from comex_fast.review.server import create_app

    review = open_review(path)
    review.sorting()  # A malformed file is reported here, and the first request finds its work done.
    app = create_app(review, lambda progress: refine(path, progress=progress))
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = make_server(LOOPBACK, port, app, threaded=True)
    address = f"http://{LOOPBACK}:{server.server_port}/"
    print(f"Reviewing {path} at {address} (Ctrl-C stops; every action is saved already)", flush=True)
    if browser:  # A text browser would keep the terminal until it ends.
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
    server.serve_forever()
