"""Sockets with both ends in the kernel's own processes."""

import contextlib
import socket
import time

from jupyter_gpusnap.engine.network import tcp

from support.api import post
from support.host import wait_for
from support.ports import quiet_port
from support.round_trip import Case, round_trip

PAIRS = Case(
    """
    import contextlib, hashlib, select, socket, subprocess, time
    def pair(host="127.0.0.1", listen_on=None, buffer=None):
        family = socket.AF_INET6 if ":" in (listen_on or host) else socket.AF_INET
        with socket.create_server((listen_on or host, 0), family=family, dualstack_ipv6=bool(listen_on)) as listener:
            if buffer: listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
            return socket.create_connection((host, listener.getsockname()[1])), listener.accept()[0]
    def fill(sock):
        sent = b""
        with contextlib.suppress(BlockingIOError):
            while True: data = os.urandom(2**18); sent += data[:sock.send(data, socket.MSG_DONTWAIT)]
        return sent
    def read(sock, size):
        data = b""
        while len(data) < size and select.select([sock], [], [], 30)[0] and (more := sock.recv(size - len(data))):
            data += more
        return data
    pairs = [pair(), pair(buffer=4096), socket.socketpair()]
    with contextlib.suppress(OSError): pairs += [pair("::1"), pair(listen_on="::")]
    sent = [(b, fill(a)) for ends in pairs for a, b in (ends, ends[::-1])]
    pairs[0][0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1); pairs[0][1].setblocking(False)
    epoll = select.epoll(); epoll.register(pairs[0][1], select.EPOLLIN)
    options = lambda: [(os.get_blocking(s.fileno()), s.getsockopt(6, 1), s.getsockopt(1, 2), s.getsockopt(1, 18))
                       for s in pairs[0]] + [pairs[1][1].getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)]
    before = options()

    half, other_half = pair(); half.sendall(os.urandom(4)); half.shutdown(socket.SHUT_WR)
    gone, left = pair(); last_words = fill(gone); gone.close()
    ours, theirs = pair(); subprocess.Popen(["cat"], stdin=theirs, stdout=theirs); theirs.close()
    ours.sendall(os.urandom(4))
    udp = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(2)]
    for each in udp: each.bind(("127.0.0.1", 0))
    for each, other in (udp, udp[::-1]): each.connect(other.getsockname()); each.settimeout(30)
    udp[0].send(os.urandom(4)), udp[0].send(os.urandom(2))
    """,
    """
    assert options() == before and epoll.poll(0)
    assert all(read(sock, len(data)) == data for sock, data in sent) and not epoll.poll(0)
    for a, b in [*pairs, (other_half, half), (ours, ours)]: a.sendall(b"more"); print(read(b, 4))
    assert read(left, len(last_words) + 1) == last_words
    udp[0].send(b"more")
    print(read(other_half, 4), other_half.recv(1), read(ours, 4), [udp[1].recv(9) for _ in range(3)])
    """,
)


def test_connections_come_back_with_what_was_in_flight(any_site):
    round_trip(any_site, PAIRS)


LISTENER = """
import os, socket
listener = socket.create_server(("127.0.0.1", 0))
first, *waiting = [socket.create_connection(listener.getsockname(), 30) for _ in range(3)]
accepted = listener.accept()[0]
for client in (first, *waiting): client.sendall(os.urandom(4))
waiting[1].shutdown(socket.SHUT_WR)
"""
SERVE = """
servers = [accepted, listener.accept()[0], listener.accept()[0]]
assert [server.getpeername() for server in servers] == [client.getsockname() for client in (first, *waiting)]
for server in servers: server.sendall(server.recv(4))
print([client.recv(4) for client in (first, *waiting)], servers[2].recv(1), first.getpeername())
"""


def test_connections_to_its_own_listener_come_back_accepted_or_not(notebook):
    notebook.run(LISTENER)
    saved = post(notebook, "snapshot")
    assert saved["warnings"] == []
    expected = notebook.run(SERVE)
    assert post(notebook, "restore", name=saved["name"])["warnings"] == []
    assert notebook.run(SERVE) == expected


def test_a_listener_gets_its_port_back_while_its_old_connections_linger(notebook):
    """Without SO_REUSEADDR, and with the accepted end closed first, which leaves that in TIME_WAIT."""
    notebook.run(
        f"import socket; listener = socket.socket(); listener.bind(('127.0.0.1', {quiet_port()})); listener.listen()\n"
        "client = socket.create_connection(listener.getsockname(), 30); server = listener.accept()[0]"
    )
    name = post(notebook, "snapshot")["name"]
    notebook.run("server.close(); client.close(); listener.close()")
    assert post(notebook, "restore", name=name)["warnings"] == []
    talk = "server.send(b'x'); print(client.recv(1), client.getpeername() == listener.getsockname())"
    assert notebook.run(talk) == "b'x' True"


def test_a_lingering_connection_is_waited_out_while_its_clients_port_is_taken(monkeypatch):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0)), listener.listen()
        address = listener.getsockname()
        with socket.create_connection(address) as client:
            listener.accept()[0].close()
            client.recv(1)
            theirs = client.getsockname()
    stranger = wait_for(lambda: tcp.table()[address, theirs].state == tcp.TIME_WAIT) and socket.socket()
    with contextlib.suppress(OSError):  # then another has it already
        stranger.bind(theirs)
    waits, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: (waits.append(stranger.close()), sleep(seconds)))
    tcp.end_time_wait({address[1]})
    socket.create_server(address).close()
    assert waits


def test_a_connection_that_cannot_be_kept_is_named_and_left_working(notebook):
    notebook.run(
        "import socket\nwith socket.create_server(('127.0.0.1', 0)) as listener:\n"
        "    client = socket.create_connection(listener.getsockname()); server = listener.accept()[0]\n"
        "client.send(b'ab', socket.MSG_OOB)"
    )
    saved = post(notebook, "snapshot")
    assert "urgent data" in " ".join(saved["warnings"])
    assert notebook.run("print(server.recv(1, socket.MSG_OOB), server.recv(1))") == "b'b' b'a'"
    assert "urgent data" in " ".join(post(notebook, "restore", name=saved["name"])["warnings"])
    assert notebook.run("print(server.recv(1))") == "b''"
