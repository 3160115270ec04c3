"""What is particular to a load with no privilege. The suite of states runs under it wherever `any_site` is used."""

import subprocess
import textwrap

import pytest

from support import users
from support.api import failure, remember
from support.round_trip import Case, round_trip
from support.site import Site

STATIC = """
#include <stdio.h>
#include <unistd.h>
int main(int count, char **words) {
    do printf("%d %d %s\\n", getpid(), getppid(), words[count - 1]), fflush(0); while (getchar() > 0);
}
"""
START_STATIC = """
import os, subprocess
child = subprocess.Popen(["./static", f"--pid={os.getpid()}"], stdin=-1, stdout=-1, bufsize=0)
pid, parent, option = child.stdout.readline().split(); assert option == b"--pid=" + parent
"""
# It spends most of its life before any library's constructor has run, as if its loader had much to do.
SLOW_START = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
static void load(void) { while (clock() < CLOCKS_PER_SEC / 10); }
__attribute__((section(".preinit_array"), used)) static void (*first)(void) = load;
int main(int count, char **words) { printf("%d %d\\n", getppid() == atoi(words[1]), !getenv("LD_PRELOAD")); }
"""
LANDLOCK = """
import ctypes; libc, no_sockets = ctypes.CDLL(None), ctypes.c_uint64(1 << 9)
assert libc.prctl(38, 1, 0, 0, 0) == libc.syscall(446, libc.syscall(444, ctypes.byref(no_sockets), 8, 0), 0) == 0
libc.close(3)"""
WAITS = Case(
    """
    import ctypes, fcntl, mmap, pty, signal, socket, subprocess, tempfile, threading, time
    libc = ctypes.CDLL(None); libc.popen.restype = ctypes.c_void_p
    # A shell with job control, on a terminal whose number the other copy has.
    shell, terminal = pty.fork()
    if not shell: os.execlp("bash", "bash", "--norc", "-i")
    def say(line, answer):
        os.write(terminal, line); seen = b""
        while answer not in seen: seen += os.read(terminal, 999)
    say(b"sh -c 'echo be$0; exec sleep 600' gun\\n", b"begun")

    # Threads that wait for a child, each in another way, until it has read a line.
    codes, (lines, feed) = {}, os.pipe(); os.set_inheritable(lines, True)
    command = f"read _ </dev/fd/{lines}; exit {os.urandom(1)[0] % 99 + 1}"
    ways = {
        "system": lambda: os.system(command),
        "pclose": lambda: libc.pclose(ctypes.c_void_p(libc.popen(command.encode(), b"r"))),
        "run": lambda: subprocess.run(command, shell=True, close_fds=False).returncode << 8,
        "waitid": lambda: os.waitid(os.P_PID, os.posix_spawnp("sh", ["sh", "-c", command], {}), 4).si_status << 8,
    }
    threads = [threading.Thread(target=lambda n=n: codes.update({n: ways[n]()})) for n in ways]
    for thread in threads: thread.start()
    while sum(open(f"/proc/self/task/{t.native_id}/wchan").read() == "do_wait" for t in threads) < 4: time.sleep(0.01)

    # Two openings of one file at one offset, and one opening under two descriptors.
    one, other = (os.open(os.__file__, os.O_RDONLY) for _ in range(2)); twin = os.dup(one)
    # Shared memory that only a descriptor, or only a mapping with an offset, leads to.
    os.write(memory := libc.memfd_create(b"m", 0), os.urandom(8192)); view = mmap.mmap(memory, 4096, offset=4096)
    os.write(gone := libc.memfd_create(b"g", 0), os.urandom(8192)); libc.mmap.restype = ctypes.c_void_p
    tails = [libc.mmap(None, 4096, 1, flags, gone, 4096) for flags in (mmap.MAP_SHARED, mmap.MAP_PRIVATE)]
    os.close(gone)

    folder = tempfile.mkdtemp(); open(folder + "/note", "w").write("saved")
    listener = socket.create_server(folder + "/socket", family=socket.AF_UNIX)
    """,
    """
    os.write(feed, b"\\n" * 4)
    for thread in threads: thread.join()
    assert len(codes) == 4 and set(codes.values()) == {int(command.split()[-1]) << 8}, codes

    assert os.tcgetpgrp(terminal) != shell
    os.write(terminal, b"\\x03")
    while os.tcgetpgrp(terminal) != shell: time.sleep(0.01)
    say(b"echo $? $$\\n", b"130 %d" % shell)

    os.read(one, 3); assert [os.lseek(fd, 0, os.SEEK_CUR) for fd in (other, twin)] == [0, 3]
    view[:2] = b"ok"; assert os.pread(memory, 2, 4096) == b"ok"

    # Each copy has its own temporary files, under the old names, also for other programs.
    assert subprocess.getoutput(f"cd {folder} && cat note && mv {folder}/note {folder}/read") == "saved"
    assert sorted(os.listdir(folder)) == ["read", "socket"]
    (client := socket.socket(socket.AF_UNIX)).connect(folder + "/socket")
    assert client.send(b"!") and listener.accept()[0].recv(1)
    print(codes["system"], view[2:9], [ctypes.string_at(tail, 9) for tail in tails])
    """,
)


@pytest.fixture(scope="module")
def confined(criu):
    site = Site(criu, "confined")
    subprocess.run(["cc", "-static", "-xc", "-", "-o", site.root / "static"], input=STATIC, text=True, check=True)
    yield site
    site.close()


@pytest.mark.parametrize("any_site", ["confined"], indirect=True)
def test_waits_terminals_shared_openings_and_temporary_files(any_site):
    round_trip(any_site, WAITS)


def test_what_a_load_could_not_keep_in_its_sandbox_is_refused_by_name(confined):
    notebook = confined.start(env=confined.python_path(users.TESTS)).open("sandbox.ipynb")
    unharmed = remember(notebook)
    children = {
        "from support import confinement; confinement.install({99: 1})": "has a seccomp filter of its own",
        "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)": "has forbidden tracing",
        LANDLOCK: "Landlock rules",
    }
    for code, cause in children.items():
        notebook.run(
            textwrap.dedent(f"""
            import subprocess, sys
            code = {code!r} + "; print(flush=True); input()"
            child = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)
            assert child.stdout.readline()""")
        )
        error = failure(notebook, "%gpusnap save")
        assert cause in error and "child process" in error.lower()
        assert cause in notebook.run("%gpusnap check") or (code is LANDLOCK and not users.AM_ROOT)
        notebook.run("child.kill(); child.wait()")
    notebook.run("%gpusnap save")
    unharmed()


def test_a_static_program_is_refused_by_name_but_does_not_cost_a_stopping_server_its_kernel(confined):
    server = confined.start(save_on_exit=True)
    notebook = server.open("static.ipynb")
    notebook.run("%gpusnap save plain")
    notebook.run("%gpusnap load plain")
    unharmed = remember(notebook)
    notebook.run(START_STATIC)
    for text in (notebook.run("%gpusnap check"), failure(notebook, "%gpusnap save")):
        assert "(`static --pid=" in text and "cannot take new process ids" in text
    unharmed()
    server.stop()
    notebook = confined.start().open("static.ipynb")
    assert "has been ended" in notebook.run("%gpusnap load")
    assert notebook.run("print(child.wait())") == "-9"
    unharmed(notebook)


def test_a_program_that_is_starting_at_a_save_is_neither_refused_nor_left_without_its_ids(confined):
    subprocess.run(["cc", "-xc", "-", "-o", confined.root / "slow"], input=SLOW_START, text=True, check=True)
    notebook = confined.start().open("slow.ipynb")
    start = "subprocess.Popen('while [ ! -e done ]; do ./slow $$; done', shell=True, stdout=-1, stderr=-2, text=True)"
    notebook.run(f"import subprocess; loop = {start}; loop.stdout.readline();")
    for _ in range(2):
        assert "Note" not in notebook.run("%gpusnap save") + notebook.run("%gpusnap load")
    assert notebook.run("open('done', 'w').close(); print({'1 1\\n', *loop.stdout})") == "{'1 1\\n'}"


DRIVERS_SOCKET = """
name, listener, caller = f"\\0cuda-uvmfd-1-{os.getpid()}\\0", *(socket.socket(socket.AF_UNIX) for _ in "12")
listener.bind(name); listener.listen(); caller.connect(name); listener.settimeout(0); listener.accept()
"""


def test_two_copies_each_have_the_socket_that_the_cuda_driver_names_after_their_id(confined):
    server = confined.start()
    first, second = server.open("first.ipynb"), server.open("second.ipynb")
    first.run("import os, socket\n%gpusnap save twice")
    second.run("%gpusnap load twice")
    assert second.run(DRIVERS_SOCKET + "print(name)") == first.run(DRIVERS_SOCKET + "print(name)")


@pytest.mark.parametrize("any_site", ["ordinary"], indirect=True)
def test_a_kernel_is_in_a_user_namespace_only_while_a_program_needs_its_old_id(any_site, confined):
    (any_site.root / "static").hardlink_to(confined.root / "static")
    notebook = any_site.start().open("a.ipynb")
    namespaces = "print([os.readlink(f'/proc/self/ns/{kind}') for kind in ('user', 'pid', 'mnt')])"
    notebook.run(START_STATIC)
    plain = notebook.run(namespaces)
    assert "user namespace" in notebook.run("%gpusnap check") and "user namespace" in notebook.run("%gpusnap save one")
    assert "needs its old process ids" in notebook.run("%gpusnap load one")
    notebook.run("child.stdin.write(b'?'); assert child.stdout.readline().split() == [pid, parent, option]")
    assert notebook.run(namespaces) != plain
    notebook.run("child.kill(); child.wait()\n%gpusnap save two")
    notebook.run("%gpusnap load two")
    assert notebook.run(namespaces) == plain and notebook.run("print(os.getpid() == int(parent))") == "True"
