"""Ports for the servers that tests start."""

import random
import socket

# Kernels choose from higher ports, for outgoing connections and for a bind to port 0. One of those could be chosen
# again in the seconds that a server takes to start.
PORTS = range(11000, 16000)


def reserve_port(among=PORTS):
    """A free TCP port of loopback, which no other call in any process returns while this process lives.

    The reservation is a UDP socket with the same number, since that leaves the TCP port to the server.
    """
    # In random order, since a killed SeaweedFS leaves sockets in /tmp that are named for its ports.
    for port in random.Random().sample(among, len(among)):
        with socket.socket(type=socket.SOCK_DGRAM) as reservation, socket.socket() as probe:
            try:
                reservation.bind(("127.0.0.1", port))
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            reservation.detach()  # It stays open until the process ends.
            return port
    raise OSError(f"No port of {among} is free.")
