"""Which class a configuration's method is."""

from comex_fast.config import Config
from comex_fast.errors import InputError
from comex_fast.methods.comex import ComEx, Uno
from comex_fast.methods.method import Method
from comex_fast.methods.simgcd import SimGcd
from comex_fast.methods.stored.method import StoredTargets

_BY_NAME = {method.name: method for method in (ComEx, Uno, SimGcd)}


def method_of(config: Config) -> type[Method]:
    return StoredTargets if config.objective.target_epochs else _BY_NAME[config.method]


def check_own(method: object) -> None:
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"method must be a name or a subclass of comex_fast.Method, not {method!r}")
    if method.loss is Method.loss:
        raise InputError(f"{method.__name__} needs a loss(self, batch)")
    if method.name not in _BY_NAME or method.experts_type is not _BY_NAME[method.name].experts_type:
        raise InputError(f"{method.__name__} must keep name and experts_type, because a run opens without its code")
