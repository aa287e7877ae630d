"""Sends a message to the user's addresses, from a process of its own, so that a dead endpoint delays nothing.

That process reads its task from standard input, which keeps the addresses out of process listings. What it
prints never names one.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

from . import paths
from .environment import environment_of
from .facts import installed_stack
from .masking import Mask
from .protocol import Notification
from .wire import AgentError, dumps, loads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from urllib.request import OpenerDirector

    from .protocol import HostJob

_LONGEST_TEXT = 1500
_TIMEOUT_SECONDS = 10
_PAUSES = (0.1, 1, 4, 10)
"""The waits before each further try, in multiples of `Recipients.patience`."""
_NTFY_HEADERS = {"X-Template": "yes", "X-Message": "{{.message}}"}
"""They make ntfy show one field of the JSON. Other services ignore them."""


class Undelivered(Exception):
    def __init__(self, cause: str, is_final: bool = False) -> None:
        self.cause, self.is_final = cause, is_final


def send(job: HostJob, event: str, text: str) -> None:
    """Sends a message about a job from its host, if the user has given an address. It returns at once."""
    if job.notify:
        text = os.fsdecode(Mask(job.secrets.values()).whole(os.fsencode(text)))
        start_on_host(job, "notify", Notification(job.notify, event, text))


def start_on_host(job: HostJob, module: str, task: object) -> None:
    """Runs one of the agent's modules on a task, in the Python that has Apprise if that is needed."""
    log_path = f"{paths.attempt_folder(job.run, job.attempt)}/log"
    with suppress(OSError, AgentError), open(log_path, "ab") as log:  # A failure must not end the job.
        env, python = environment_of(job.stack or installed_stack(job.project)), sys.executable
        if job.notify and not all(map(_is_webhook, job.notify.addresses)):
            python = env.get("TRAINRIG_STORAGE_PYTHON", python)
        start([python, "-I", "-Xutf8", paths.ENTRY, f"agent.{module}"], task, log.fileno(), env)


def start(
    command: list[str], task: object, output: int, env: dict[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Starts a process that outlives this one, and hands it its task."""
    process = subprocess.Popen(
        command,
        env=env,
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert process.stdin
    with process.stdin as pipe:
        pipe.write(dumps(task).encode())
    return process


def _is_webhook(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


def deliver(message: Notification) -> bool:
    """Tries each address until it has the message, for some minutes. Returns whether all have."""
    from concurrent.futures import ThreadPoolExecutor

    def deliver_to(number: int, address: str) -> bool:
        for tries, pause in enumerate((0, *_PAUSES)):
            time.sleep(pause * message.to.patience)
            try:
                (_post if _is_webhook(address) else _hand_to_apprise)(address, message.event, text)
                return True
            except Undelivered as error:
                if not tries:
                    then = "Check `job.notify` and TRAINRIG_NOTIFY." if error.is_final else "Trying again."
                    with suppress(OSError):
                        line = f"trainrig: a message did not reach address {number}: {error.cause}. {then}\n"
                        os.write(1, line.encode())
                if error.is_final:
                    break
        return False

    text, addresses = f"{message.to.heading}: {message.text}"[:_LONGEST_TEXT], message.to.addresses
    text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    with ThreadPoolExecutor(len(addresses)) as pool:
        return all(list(pool.map(deliver_to, range(1, len(addresses) + 1), addresses)))


def _post(address: str, event: str, text: str) -> None:
    """Slack shows `text`, in which it reads the angle brackets as mentions and links."""
    import base64
    import html
    from http.client import HTTPException
    from string import punctuation
    from urllib.error import HTTPError
    from urllib.parse import quote, unquote, urlsplit
    from urllib.request import Request

    url, headers = urlsplit(address), {"Content-Type": "application/json", "User-Agent": "trainrig"}
    login, _, host = url.netloc.rpartition("@")
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    body = json.dumps({"text": html.escape(text, quote=False), "message": text, "event": event}).encode()
    try:
        target = quote(url._replace(netloc=host.encode("idna").decode()).geturl(), safe=punctuation)
        request = Request(target, body, {**headers, **_NTFY_HEADERS})
        _opener(url.hostname).open(request, timeout=_TIMEOUT_SECONDS).close()
    except HTTPError as error:
        raise Undelivered(f"HTTP {error.code}", error.code < 500 and error.code not in (408, 429)) from None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)  # Its text may hold the address.
        raise Undelivered(type(cause if isinstance(cause, Exception) else error).__name__) from None


def _opener(host: str | None) -> OpenerDirector:
    """Follows no redirect, because that would drop the body and still look like a success."""
    import ssl
    from urllib import request

    context, opener = ssl.create_default_context(), request.OpenerDirector()
    if sys.platform == "darwin":  # Python from python.org comes with no certificates.
        context.load_verify_locations("/etc/ssl/cert.pem")
    opener.add_handler(request.ProxyHandler({} if host in ("127.0.0.1", "localhost", "::1") else None))
    opener.add_handler(request.HTTPSHandler(context=context))
    for handler in (request.HTTPHandler, request.HTTPErrorProcessor, request.HTTPDefaultErrorHandler):
        opener.add_handler(handler())
    return opener


def _hand_to_apprise(address: str, _event: str, text: str) -> None:
    try:
        from apprise import Apprise
    except ImportError:
        raise Undelivered("Apprise is not installed, which set-up does", is_final=True) from None
    title, _, body = text.partition("\n")
    if not Apprise(address).notify(body or title, title if body else "", body_format="text"):
        raise Undelivered("Apprise could not send it")


def main() -> None:
    deliver(loads(sys.stdin.read()))


if __name__ == "__main__":
    main()
