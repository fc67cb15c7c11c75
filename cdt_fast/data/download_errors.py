"""Why a download failed. HTTP libraries wrap the cause in errors that do not name it."""

import socket
import ssl

NETWORK_FAULTS = ssl.SSLError, socket.gaierror, ConnectionError, TimeoutError


def root_cause(error: BaseException) -> str:
    """The network's own fault, if one lies behind `error`."""
    inner: BaseException | None = error
    while inner is not None and not isinstance(inner, NETWORK_FAULTS):
        inner = inner.__cause__ or inner.__context__
    cause = inner or error
    kind = "TLS failed" if isinstance(cause, ssl.SSLError) else type(cause).__name__
    return f"{kind}: {cause}".splitlines()[0]
