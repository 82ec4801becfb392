"""The errors that a user can cause. The command line prints each as one message and exits with 2."""


class FmhaError(Exception):
    """Base of every error whose message is meant for the user."""


class BadInput(FmhaError, ValueError):
    """Tensors, options or a file that do not describe an attention problem."""


class NotModelled(FmhaError, NotImplementedError):
    """Upstream can do this, but fmha-ref has no model of it."""


class NoKernel(FmhaError):
    """Upstream's dispatcher has no kernel for this problem."""


class FaultyKernel(FmhaError):
    """The kernel is wrong on a call that a drop-in function was given, or that was to become a golden."""


class DoesNotBuild(FmhaError):
    """The user's checkout or source does not give the kernel that it should: it fails to generate, compile or load."""


class Unavailable(FmhaError):
    """This machine lacks something that the request needs: an extra, a runtime, a device."""


def missing_extra(extra: str, purpose: str) -> Unavailable:
    """The error for an optional dependency that is not installed."""
    return Unavailable(f"{purpose} needs the '{extra}' extra. In a checkout of fmha-ref, run: pip install '.[{extra}]'")
