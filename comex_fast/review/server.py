"""The review page's server. It answers only its own page at its secret address, and reads only the run's photos."""

import hmac
import io
import logging
import threading
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, request

from comex_fast.data.decoding.pictures import SMALLEST_SIDE, Unreadable
from comex_fast.data.decoding.probing import read_photo
from comex_fast.errors import InputError
from comex_fast.review import accounts, views
from comex_fast.review.questions import Question
from comex_fast.review.reviewing import Review
from comex_fast.review.views import Json

logger = logging.getLogger(__name__)
Refine = Callable[[Callable[[float, str], None]], object]
_SIDES = {"small": 192, "large": 1600}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _Refining:
    """One refinement at a time, in the background."""

    def __init__(self, refine: Refine) -> None:
        self.refine = refine
        self.status: Json = {"running": False}

    def start(self) -> None:
        if not self.status["running"]:
            self._report(0, "Starting")
            threading.Thread(target=self._run, daemon=True).start()

    def _report(self, share: float, stage: str) -> None:
        self.status = {"running": True, "share": share, "stage": stage}

    def _run(self) -> None:
        try:
            self.refine(self._report)
            self.status = {"running": False}
        except Exception as error:  # The page must hear of any failure, or its bar would never end.
            logger.error("Refining failed: %s", error, exc_info=not isinstance(error, InputError | OSError))
            self.status = {"running": False, "error": str(error)}


def create_app(review: Review, refine: Refine, locate: Callable[[Path], int], secret: str) -> Flask:
    """Every route lies under /`secret`/. Other accounts can reach the port, and a cookie would reach theirs."""
    app, refining, turn = Flask(__name__), _Refining(refine), threading.Lock()
    # A foreign name that resolves to this machine would make another site's page the same origin.
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=16 << 20)

    app.wsgi_app = _behind(secret, app.wsgi_app)  # type: ignore[method-assign]

    @app.before_request
    def refuse_other_sites() -> None:
        is_foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and request.path != "/"
        if is_foreign or request.headers.get("Origin") not in (None, request.host_url.rstrip("/")):
            abort(403)

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(InputError)
    @app.errorhandler(OSError)
    def explain(error: Exception) -> tuple[Json, int]:
        return {"error": str(error)}, 409

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/api/overview")
    def overview() -> Json:
        with turn:
            return views.overview(review, max(0, request.args.get("skipped", 0, int)))

    @app.get("/api/gallery")
    def gallery() -> Json:
        query = request.args
        wanted = views.Wanted(query["label"], query.get("search", ""), "added" in query, "doubtful" in query)
        with turn:
            return views.gallery(review.sorting(), wanted, query.get("count", 0, int))

    @app.get("/api/surprise")
    def surprise() -> Json:
        query = request.args
        with turn:
            return {"text": accounts.surprise(review.sorting(), query["label"], query["name"], "merge" in query)}

    @app.post("/api/<action>")
    def act(action: str) -> Json:
        fields = request.get_json()
        with turn:
            if action == "locate":
                return {"found": locate(Path(_field(fields, "folder", str).strip()))}
            if action != "refine":
                before = review.sorting()
                return _act(review, action, fields) | {"account": accounts.account(before, review.sorting())}
            refining.start()
            return {}

    @app.get("/api/progress")
    def progress() -> Json:
        return refining.status

    @app.get("/photo/<any(small, large):size>/<identity>")
    def photo(size: str, identity: str) -> Response:
        try:
            content = (_thumbnail if size == "small" else _jpeg)(*_photo(review, identity), _SIDES[size])
        except Unreadable:
            abort(404)
        return Response(content, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=600"})

    return app


def _behind(secret: str, application: Callable[..., Iterable[bytes]]) -> Callable[..., Iterable[bytes]]:
    def guarded(environment: dict[str, Any], start: Any) -> Iterable[bytes]:
        first, slash, rest = environment["PATH_INFO"].removeprefix("/").partition("/")
        if not hmac.compare_digest(first.encode(), secret.encode()):
            return Response("Open the address that `comex-fast review` printed.", 403)(environment, start)
        return application(environment | {"SCRIPT_NAME": f"/{secret}", "PATH_INFO": slash + rest}, start)

    return guarded


def _field(fields: Any, name: str, *kinds: type) -> Any:
    return fields[name] if isinstance(fields, dict) and isinstance(fields.get(name), kinds) else abort(400)


def _act(review: Review, action: str, fields: Any) -> Json:
    field = partial(_field, fields)

    def paths() -> list[str]:
        return [_photo(review, str(identity))[0] for identity in field("photos", list)]

    if action == "move":
        review.move(paths(), field("label", str))
    elif action == "rename":
        return {"label": review.rename(field("label", str), field("name", str))}
    elif action == "split":
        review.split(field("label", str))
    elif action == "answer":
        shown, labels = tuple(paths()), tuple(map(str, field("labels", list)))
        if len(shown) != len(labels) or len(shown) not in (1, 2):
            abort(400)
        question = Question("what" if len(shown) == 1 else "same", shown, labels, 0, field("names_cluster", bool))
        review.answer(question, field("reply", str, bool))
    elif action in ("undo", "redo", "take_back_followers", "restore", "accept_removal"):
        getattr(review, action)()
    else:
        abort(404)
    return {}


def _photo(review: Review, identity: str) -> tuple[str, int]:
    """Its path and its digest."""
    photos = review.photos
    if (row := views.rows_by_id(photos).get(identity)) is None:
        abort(404)
    return photos.pile.paths[row], photos.digests[row]


def _jpeg(path: str, digest: int, side: int) -> bytes:
    picture, content = read_photo(path, digest, max(side, SMALLEST_SIDE)), io.BytesIO()
    picture.thumbnail((side, side))
    picture.save(content, "jpeg", quality=85)
    return content.getvalue()


_thumbnail = lru_cache(4096)(_jpeg)
