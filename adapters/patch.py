"""The one way in which the plugin changes another package. docs/patches.md has a row for each patch.

@patch("verl.module:Class.method", expects=("batch",))
def counted(counter, original, *args, **kwargs):
    "This line is the patch's row in the docs."

counted.install(counter)               # for the whole process
counted.install(counter, on=instance)  # for one object, outside any override in its class
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tim_plugin.errors import TimError

Original = Callable[..., Any]
DECLARED: list["Patch"] = []
_installed: dict["Patch", None] = {}


@dataclass
class _Slot:
    """The state of one installed patch, or None once it is uninstalled."""

    state: tuple[object, ...] | None


@dataclass(frozen=True, eq=False)
class Patch:
    """A change to `target`: a function that takes the parameters `expects`, or if that is None, a value."""

    target: str
    expects: tuple[str, ...] | None
    replacement: Callable[..., Any]
    outermost: Callable[[Original], Original] | None = None

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.replacement) or "").partition("\n")[0]

    @property
    def _name(self) -> str:
        return self.target.replace(":", ".").rpartition(".")[2]

    def check(self) -> Any:
        """Returns the target's module or class, if the target is as expected."""
        try:
            owner = pkgutil.resolve_name(self.target.removesuffix(self._name).rstrip("."))
            owner = getattr(owner, "__ray_actor_class__", owner)
            found = getattr(owner, self._name)
            if self.expects is None or set(self.expects) <= set(inspect.signature(found).parameters):
                return owner
            problem = f"it takes {inspect.signature(found)}"
        except (ImportError, AttributeError, TypeError) as error:
            problem = str(error)
        if self.expects is None:
            wanted = ""
        else:
            wanted = f" with the parameters ({', '.join(self.expects)})"
        raise TimError(
            f"the plugin has to change {self.target}{wanted}, but {problem}. Use an unmodified version of that "
            "package which the plugin supports; `tim env` shows what is installed."
        )

    def install(self, *state: object, on: object = None) -> None:
        """`state` goes to the replacement ahead of the original. Installing again only renews that."""
        named = self.check()
        owner = named if on is None else on
        if not hasattr(owner, self._name):
            raise TimError(f"the plugin has to change {self.target}, which a {type(owner).__name__} does not have")
        original = getattr(owner, self._name)
        _installed[self] = None
        if self.expects is None:
            setattr(owner, self._name, self.replacement(*state, original))
            return
        # Kept on the function, where it is still found under another library's wrapper.
        slots = getattr(original, "tim_patches", {})
        if self in slots:
            slots[self].state = state
            return
        slot = _Slot(state)

        @functools.wraps(original, updated=())
        def patched(*args: object, **kwargs: object) -> object:
            if slot.state is None:
                return original(*args, **kwargs)
            return self.replacement(*slot.state, original, *args, **kwargs)

        vars(patched)["tim_patches"] = slots | {self: slot}
        setattr(owner, self._name, self.outermost(patched) if self.outermost else patched)

    def uninstall(self, on: object = None) -> None:
        """Calls go straight to the original from now on. The wrapper stays, since another may lie around it."""
        function = getattr(self.check() if on is None else on, self._name, None)
        if slot := getattr(function, "tim_patches", {}).get(self):
            slot.state = None

    def install_on_import(self, *state: object, optional: bool = False) -> None:
        """Installs it once the target's module is imported. An `optional` patch that does not fit is left out."""
        import wrapt

        def install(_: object) -> None:
            try:
                self.install(*state)
                _drop_copies(self.check(), self._name)
            except TimError:
                if not optional:
                    raise

        wrapt.register_post_import_hook(install, self.target.partition(":")[0])

    @contextmanager
    def applied(self, *state: object, on: object = None) -> Iterator[None]:
        """The patch is installed for the duration of a block."""
        owner = self.check() if on is None else on
        before = vars(owner).get(self._name)
        self.install(*state, on=on)
        try:
            yield
        finally:
            if before is None:
                delattr(owner, self._name)
            else:
                setattr(owner, self._name, before)


def _drop_copies(owner: object, name: str) -> None:
    """Ray copies inherited methods into an actor's class, where one from before a patch would hide it."""
    heirs: list[type] = type.__subclasses__(owner) if isinstance(owner, type) else []
    for heir in heirs:
        if name in vars(heir) and "__ray_actor_class__" in vars(heir):
            delattr(heir, name)
        _drop_copies(heir, name)


def patch(
    target: str, expects: tuple[str, ...] | None, outermost: Callable[[Original], Original] | None = None
) -> Callable[[Callable[..., Any]], Patch]:
    """Declares a patch. With `expects=None`, the function takes the target's value and returns the new one.

    `outermost` is a decorator of the target that looks at its caller, and so has to go around the patch too.
    """

    def declare(replacement: Callable[..., Any]) -> Patch:
        DECLARED.append(Patch(target, expects, replacement, outermost))
        return DECLARED[-1]

    return declare


def install_methods(state: object, on: object) -> None:
    """Install on one object each patch that is declared in the class of `state`, or inherited by it."""
    for member in _declared_in(state):
        member.install(state, on=on)


def uninstall_methods(state: object, on: object) -> None:
    """Undo `install_methods`, however far it got."""
    for member in _declared_in(state):
        member.uninstall(on=on)


def _declared_in(state: object) -> list[Patch]:
    members = {name: member for base in reversed(type(state).__mro__) for name, member in vars(base).items()}
    return [member for member in members.values() if isinstance(member, Patch)]


def installed() -> list[Patch]:
    """Returns the patches that this process has installed so far."""
    return list(_installed)
