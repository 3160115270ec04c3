/* What a path means, and the calls that only pass one on. files.c has those that do more. */
#include "aliases.h"

#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>

#define SHARED_MEMORY "/dev/shm"
#define DRIVER_SOCKET "cuda-uvmfd-"

#define EACH_REDIRECT \
    for (const struct redirect *each = (const void *)(table->number + table->numbers), *end = each + table->redirects; \
         each < end; each++)

/* However it is spelt: relative, or through symbolic links. */
static int is_in(const char *folder, int at, const char *path, size_t length) {
    if (length >= PATH_MAX) return 0;
    char parent[length + 2];
    strcpy(mempcpy(parent, path, length), ".");
    struct stat ours, theirs;
    return !RAW(SYS_newfstatat, at, (long)parent, (long)&theirs) && !RAW(SYS_stat, (long)folder, (long)&ours)
               ? ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino
               : length == strlen(folder) + 1 && !strncmp(path, folder, length - 1);
}

static const struct redirect *moved_folder(const char *path) {
    EACH_REDIRECT {
        size_t length = *TEXT(each->name) ? 0 : strlen(TEXT(each->folder));
        if (length && !strncmp(path, TEXT(each->folder), length) && (!path[length] || path[length] == '/')) return each;
    }
    return NULL;
}

/* Not inlined: the C library declares paths as never null, and the compiler would drop the test. */
__attribute__((noipa)) int may_move(int at, const char *path) {
    return path && (moved_folder(path) || may_name_task(at, path));
}

__attribute__((noipa)) const char *meant(int at, const char *path, char *room) {
    if (room && strlen(path) < PATH_MAX - 256) {
        const struct redirect *folder = moved_folder(path);
        if (!folder) return proc_path(at, path, room);
        stpcpy(stpcpy(room, TEXT(folder->target)), path + strlen(TEXT(folder->folder)));
        path = room;
    }
    if (!table->redirects || !path) return path;
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    EACH_REDIRECT
        if (*name && !strcmp(name, TEXT(each->name)) && is_in(TEXT(each->folder), at, path, name - path))
            return TEXT(each->target);
    return path;
}

/* Shared memory and semaphores are files in /dev/shm, those of semaphores with a prefix. So are their targets. */
const char *meant_in_memory(const char *prefix, const char *name) {
    size_t length = strlen(prefix);
    EACH_REDIRECT
        if (!strcmp(TEXT(each->folder), SHARED_MEMORY) && !strncmp(TEXT(each->name), prefix, length) &&
            !strcmp(TEXT(each->name) + length, name + strspn(name, "/")))
            return TEXT(each->target) + sizeof SHARED_MEMORY + length;
    return name;
}

long open_beside_table(const char *name, int flags) {
    if (!table->created) return -1;
    const char *beside = TEXT(table->created);
    char path[strlen(beside) + strlen(name) + 1];
    strcpy(path, beside);
    strcpy(strrchr(path, '/') + 1, name);
    return RAW(SYS_open, (long)path, flags | O_CLOEXEC);
}

#define AT(at, path) path = (long)MEANT(at, (const char *)path)
#define PATH(path) AT(AT_FDCWD, path)
#define FIRST(name) WRAP(name, PATH(a))
#define SECOND(name) WRAP(name, AT(a, b))
#define CHANGE(at, path) AT(at, path), note_change(at, (const char *)path)
#define CHANGES(name) WRAP(name, CHANGE(AT_FDCWD, a))
#define STREAM(name) WRAP(name, PATH(a); if (strpbrk((char *)b, "wa+")) note_change(AT_FDCWD, (char *)a))

FIRST(access) FIRST(eaccess) FIRST(euidaccess) FIRST(mkdir) FIRST(rmdir) FIRST(mkfifo)
FIRST(chdir) FIRST(opendir) FIRST(scandir) FIRST(scandir64) FIRST(__open_2) FIRST(__open64_2)
FIRST(chmod) FIRST(chown) FIRST(lchown) FIRST(utime) FIRST(utimes) FIRST(lutimes) FIRST(pathconf)
FIRST(statfs) FIRST(statfs64) FIRST(statvfs) FIRST(statvfs64)
FIRST(realpath) FIRST(__realpath_chk) FIRST(canonicalize_file_name)
FIRST(getxattr) FIRST(lgetxattr) FIRST(setxattr) FIRST(lsetxattr) FIRST(listxattr) FIRST(llistxattr)
SECOND(faccessat) SECOND(mkdirat) SECOND(mkfifoat) SECOND(fchmodat) SECOND(fchownat) SECOND(utimensat)
SECOND(__openat_2) SECOND(__openat64_2)
CHANGES(unlink) CHANGES(remove) CHANGES(creat) CHANGES(creat64) CHANGES(truncate) CHANGES(truncate64)
STREAM(fopen) STREAM(fopen64) STREAM(freopen) STREAM(freopen64)
WRAP(unlinkat, CHANGE(a, b))
WRAP(inotify_add_watch, PATH(b))
WRAP(symlink, PATH(b))
WRAP(symlinkat, AT(b, c))
WRAP(link, PATH(a); PATH(b))
WRAP(rename, CHANGE(AT_FDCWD, a); CHANGE(AT_FDCWD, b))
WRAP(linkat, AT(a, b); AT(c, d))
WRAP(renameat, CHANGE(a, b); CHANGE(c, d))
WRAP(renameat2, CHANGE(a, b); CHANGE(c, d))

/* These write the name that they have chosen over the end of their argument. */
#define TEMPLATE(name) \
    WRAP(name, char *given = (char *)a; \
         if (moved_folder(given)) { \
             char *made = (char *)MEANT(AT_FDCWD, given); \
             long result = NEXT_AS(any_function, #name)((long)made, b, c, d, e, f); \
             strcpy(strrchr(given, '/'), strrchr(made, '/')); \
             return result == (long)made ? a : result; \
         })
TEMPLATE(mkdtemp) TEMPLATE(mkstemp) TEMPLATE(mkstemp64) TEMPLATE(mkostemp) TEMPLATE(mkostemp64) TEMPLATE(mkstemps)

/* Gives the size of `real`, or 0 where `given` will do. */
static socklen_t move_address(const struct sockaddr_un *given, socklen_t size, struct sockaddr_un *real) {
    size_t start = offsetof(struct sockaddr_un, sun_path);
    if (!table->redirects && !NOW->retired) return 0;
    if (!given || size <= start || size > sizeof *given || given->sun_family != AF_UNIX) return 0;
    char path[sizeof *given] = "";
    memcpy(path, given->sun_path, size - start);
    *real = (struct sockaddr_un){.sun_family = AF_UNIX};
    /* The CUDA driver listens on a name that ends in its process id, and does not start if another has that name. */
    if (!*path && !strncmp(path + 1, DRIVER_SOCKET, strlen(DRIVER_SOCKET)) && strlen(path + 1) < 64) {
        char *id = strrchr(path + 1, '-') + 1;
        pid_t shown = atoi(id), own = real_id(NOW, shown);
        if (own == shown) return 0;
        return start + sprintf(real->sun_path + 1, "%.*s%d", (int)(id - path - 1), path + 1, own) + 2;
    }
    const char *to = moved_folder(path) ? MEANT(AT_FDCWD, path) : NULL;
    if (!to || strlen(to) >= sizeof real->sun_path) return 0;
    strcpy(real->sun_path, to);
    return sizeof *real;
}

#define ADDRESS(address, size) \
    struct sockaddr_un real; \
    socklen_t moved = move_address((void *)address, size, &real); \
    if (moved) address = (long)&real, size = moved
WRAP(bind, ADDRESS(b, c))
WRAP(connect, ADDRESS(b, c))
WRAP(sendto, ADDRESS(e, f))

/* It must end in a jump, as the loader searches by who has called. So the path cannot be on the stack. */
EXPORT void *dlopen(const char *path, int flags) {
    PER_THREAD char room[512];
    const struct redirect *folder = path ? moved_folder(path) : NULL;
    if (folder && strlen(path) + strlen(TEXT(folder->target)) < sizeof room) {
        stpcpy(stpcpy(room, TEXT(folder->target)), path + strlen(TEXT(folder->folder)));
        path = room;
    }
    return NEXT(dlopen)(path, flags);
}
