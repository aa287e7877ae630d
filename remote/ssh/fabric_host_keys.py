"""Host key checks for the connections that Fabric opens for a user's own tasks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import fabric
import paramiko

from trainrig.inventories.vocabulary import Host
from trainrig.remote.ssh.host_keys import Verifier
from trainrig.remote.ssh.route import SshOptions, find_route

_open_unchecked = fabric.Connection.open


def check_host_keys(options: SshOptions) -> None:
    """Makes every `fabric.Connection` of this process verify its host, gateways and groups included."""

    def open_checked(connection: Any) -> Any:
        if connection.is_connected:
            return None
        name = connection.original_host
        route = find_route(Host(name, name, user=connection.user, port=connection.port), options)
        verifier = Verifier(replace(route, hostname=connection.host), options.ask)
        given = connection.connect_kwargs

        def make_transport(*arguments: Any, **keywords: Any) -> paramiko.Transport:
            transport: paramiko.Transport = given.get("transport_factory", paramiko.Transport)(
                *arguments, **keywords
            )
            verifier.prefer_known_types(transport)
            return transport

        connection.client.set_missing_host_key_policy(verifier)
        connection.connect_kwargs = {**given, "transport_factory": make_transport}
        try:
            return _open_unchecked(connection)
        except BaseException:
            connection.client.close()
            raise
        finally:
            connection.connect_kwargs = given

    fabric.Connection.open = open_checked
