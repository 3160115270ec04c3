/* The shim in the kernel's children. It takes their memory in hand too, but has no thread there until a save. */
#include "shim.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* aliases/children.c preloads this in the Python programs that a notebook starts. Nothing may show in their
   environment, so it is a last folder named "." that tells them that fast_memory is on. */
EXPORT char gpusnap_shim_path[PATH_MAX];

void children_enable(void) {
    char *name = strrchr(gpusnap_shim_path, '/');
    if (name && strlen(gpusnap_shim_path) + 2 < PATH_MAX) memmove(name + 2, name, strlen(name) + 1), name[1] = '.';
}

__attribute__((constructor)) static void prepare(void) {
    Dl_info self;
    /* Not the link that the kernel was given, which is gone after a load. */
    if (!dladdr(&table, &self) || !realpath(self.dli_fname, gpusnap_shim_path) || strpbrk(gpusnap_shim_path, " :$")) {
        *gpusnap_shim_path = 0;
        return;
    }
    const char *name = strrchr(self.dli_fname, '/');
    if (!name || name - self.dli_fname < 2 || strncmp(name - 2, "/.", 2)) return;
    table.role = CHILD;
    children_enable();
}

/* The supervisor writes a path here, and has the driver's idle thread call the function. */
EXPORT char gpusnap_socket[sizeof(struct sockaddr_un) - sizeof(sa_family_t)];

EXPORT int gpusnap_listen(int owner) {
    struct sockaddr_un address = {AF_UNIX, ""};
    int before = errno, listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    memcpy(address.sun_path, gpusnap_socket, sizeof gpusnap_socket);
    int failed = bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, SOMAXCONN) ||
                 service_start(listener);
    if (failed) close(listener);
    else gpusnap_report.owner = owner;
    errno = before;
    return failed;
}
