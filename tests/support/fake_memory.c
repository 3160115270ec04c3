/* The stand-in's memory and streams. What cuMemCreate gives is a memfd, which holds rubbish at first, lives for as long
   as anything refers to it, and crashes whoever touches it while it is unmapped. Copies are noted in the file `copies`. */
#include "fake_cuda.h"

typedef struct { int type, handle_types, location, gpu; void *unused; char compression, rdma, rest[6]; } Kind;

static struct physical { int fd, imported; size_t size; Kind kind; } physical[1 << 16];
static long handles; /* none is given twice, so that a stale one shows */
static struct range { char *start; size_t size; int gpu, mapped, imported, rdma, sync, access[4]; } ranges[1 << 10];
#define EACH_RANGE for (struct range *range = ranges; range < ranges + (1 << 10); range++)

static struct range *range_at(const char *address) {
    EACH_RANGE if (range->start && address >= range->start && address < range->start + range->size) return range;
    return NULL;
}
static int add(struct range new) {
    EACH_RANGE if (__sync_bool_compare_and_swap(&range->start, NULL, new.start)) return *range = new, 0;
    abort();
}
/* The program's threads wait at the lock, and may be held there. The shim's own would wait for ever.
   With the fault `Linger`, a call waits for the lock to come. */
static void require_running(void) {
    if (!is_shim() && fault("Linger")) while (self.state == RUNNING) usleep(1000);
    while (self.state > RUNNING) is_shim() ? abort() : usleep(1000);
}

/* By address */

int cuMemAlloc_v2(char **address, size_t size) {
    require_running();
    if (!current_context()) return 201;
    return fault("Alloc") ?: (*address = calloc(1, size)) ? add((struct range){*address, size, current_context() - 1}) : 2;
}
int cuMemFree_v2(char *address) {
    require_running();
    struct range *range = range_at(address);
    return !address ? 0 : !range || range->mapped ? 1 : (free(address), range->start = NULL, 0);
}
int cuIpcGetMemHandle(char *handle, char *address) {
    struct range *range = range_at(address);
    return !range || range->mapped ? 1 : (memset(handle, 0, 64), 0);
}
typedef struct { char bytes[64]; } IpcHandle;
int cuIpcOpenMemHandle_v2(long *address, IpcHandle handle) { return handle.bytes[0] ? 400 : (*address = 1L << 40, 0); }

/* By handle */

static struct physical *live(long handle) { return handle > 0 && handle <= handles && physical[handle].size ? physical + handle : NULL; }

int cuMemCreate(long *handle, size_t size, const Kind *kind) {
    require_running();
    int code = fault("Create") ?: size % (2 << 20) || kind->type != 1 || kind->location != 1 ? 1 : size >> 36 ? 2 : 0;
    if (code) return code;
    int fd = memfd_create("fake-gpu", MFD_CLOEXEC);
    char *bytes = ftruncate(fd, size) ? NULL : mmap(NULL, size, PROT_WRITE, MAP_SHARED, fd, 0);
    munmap(memset(bytes, 0xEE, size), size);
    return physical[*handle = __sync_add_and_fetch(&handles, 1)] = (struct physical){fd, 0, size, *kind}, 0;
}
int cuMemRelease(long handle) {
    require_running();
    struct physical *memory = live(handle);
    return fault("Release") ?: !memory ? 1 : (self.imports -= memory->imported, memory->size = 0, close(memory->fd));
}
int cuMemGetAllocationPropertiesFromHandle(Kind *kind, long handle) { return live(handle) ? *kind = live(handle)->kind, 0 : 1; }
/* An exported descriptor is told by O_APPEND. */
static int reopen(int fd, int flags) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return open(path, O_RDWR | O_CLOEXEC | flags);
}
int cuMemExportToShareableHandle(int *fd, long handle, int type) {
    struct physical *memory = live(handle);
    if (!memory || memory->imported || !(type & memory->kind.handle_types)) return 1;
    return fault("Export") ?: (*fd = reopen(memory->fd, O_APPEND)) < 0;
}
int cuMemImportFromShareableHandle(long *handle, long fd) {
    struct stat file;
    int code = fstat(fd, &file) || !(fcntl(fd, F_GETFL) & O_APPEND) ? 999 : fault("Import");
    if (code) return code;
    return self.imports++, physical[*handle = ++handles] = (struct physical){reopen(fd, 0), 1, file.st_size}, 0;
}
static void *reserve(void *address, size_t size) {
    return mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);
}
int cuMemAddressReserve(void **address, size_t size) { return (*address = reserve(NULL, size)) == MAP_FAILED ? 2 : 0; }
int cuMemAddressFree(char *address, size_t size) { return range_at(address) ? 1 : munmap(address, size); }
int cuMemMap(char *address, size_t size, size_t offset, long handle) {
    require_running();
    struct physical *memory = live(handle);
    if (!memory || offset || size > memory->size || range_at(address)) return 1;
    mmap(address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, memory->fd, 0);
    self.imports += memory->imported;
    return add((struct range){address, size, memory->kind.gpu, 1, memory->imported, memory->kind.rdma});
}
#define EACH_MAPPING_IN(address, size) \
    for (struct range *range; size && (range = range_at(address)) && range->mapped && range->start == address && \
         range->size <= size; address += range->size, size -= range->size)
int cuMemSetAccess(char *address, size_t size, const struct { int type, gpu, flags; } *access, size_t count) {
    require_running();
    int code = fault("SetAccess");
    if (!code) EACH_MAPPING_IN(address, size) for (size_t at = 0; at < count; at++) {
        if (access[at].type != 1 || (access[at].gpu != range->gpu && !range->imported && !getenv("FAKE_NVLINK"))) return 101;
        range->access[access[at].gpu] = access[at].flags;
        mprotect(address, range->size, range->access[0] | range->access[1] | range->access[2] | range->access[3]);
    }
    return code ?: size != 0;
}
/* The shim does not stand in for this name. */
int fakeAccess(long *flags, const struct { int type, gpu; } *location, char *address) {
    struct range *range = range_at(address);
    return range ? *flags = range->access[location->gpu], 0 : 1;
}
int cuMemGetAccess(long *flags, const void *location, char *address) { return fakeAccess(flags, location, address); }
int cuMemUnmap(char *address, size_t size) {
    int code = fault("Unmap");
    require_running();
    if (!code) EACH_MAPPING_IN(address, size) reserve(address, range->size), self.imports -= range->imported, range->start = NULL;
    return code ?: size != 0;
}
int cuMemRetainAllocationHandle(long *handle, char *address) { return !range_at(address) || !range_at(address)->mapped; }

/* Attributes. For mapped memory they are those that an H100 gives. */

/* 4 MiB that the shim has not seen: an import, or with `array` a CUDA array. */
static struct { long start, array; } unseen;
void fakeUnseen(int array) {
    unseen.start = ((long)reserve(NULL, 8 << 20) | (2 << 20) - 1) + 1;
    unseen.array = array;
}
int cuPointerGetAttribute(long *value, int name, char *address) {
    struct range *range = range_at(address);
    if (range) {
        const long values[] = {[1] = range->mapped ? 0 : range->gpu + 1, [2] = 2, [3] = (long)address, [6] = range->sync,
            [9] = range->gpu, [10] = !range->mapped, [11] = (long)range->start, [12] = range->size, [14] = range->mapped,
            [15] = !range->mapped || range->rdma, [21] = !range->mapped};
        range->sync |= name == 5 && !range->mapped;
        return name > 21 ? 1 : (memcpy(value, values + name, name == 1 || name == 3 || name == 11 || name == 12 ? 8 : 4), 0);
    }
    /* Any other address is managed, and the start of its range. */
    if ((long)address != unseen.start) return name == 8 ? !(*value = 1) : name == 11 ? !(*value = (long)address) : 1;
    if (name == 3 && (!has_pushed_context() || unseen.array)) return has_pushed_context() ? 1 : 201;
    return *value = name <= 2 ? name : name == 3 || name == 11 ? unseen.start : name == 12 || name == 18 ? 4 << 20 : 0, 0;
}
int cuPointerGetAttributes(unsigned count, int *names, long **values, char *address) {
    while (count--) cuPointerGetAttribute(values[count], names[count], address);
    return 0;
}
int cuPointerSetAttribute(const int *value, int name, char *address) {
    struct range *range = range_at(address);
    return !range || name != 6 ? 1 : range->mapped ? 801 : (range->sync = *value, 0);
}
int cuMemGetAddressRange_v2(char **start, size_t *size, char *address) {
    struct range *range = range_at(address);
    return range ? *start = range->start, *size = range->size, 0 : 500;
}

/* Work on a stream is done only when it is waited for, and is lost if that wait fails. A stream is its context. */

static struct work { char *to; const char *from; size_t size; int value, pieces; long stream; } queued[1 << 10];
static int waiting;

static int reaches(const char *address, size_t size) {
    struct range *range = range_at(address);
    if (!range || size > range->start + range->size - address) return 0;
    return !range->mapped || range->access[current_context() - 1] == 3;
}
static int enqueue(struct work work) {
    require_running();
    if (waiting == 1 << 10 || !work.stream || work.stream != current_context()) abort();
    return queued[waiting++] = work, 0;
}
__attribute__((optimize("O2"))) static void fingerprint(const uint64_t *key, uint64_t *piece) {
    const uint32_t *words = (void *)piece[0];
    if (!reaches((char *)words, piece[1])) abort();
    for (int sum = 0; sum < 4; sum++) {
        uint64_t total = 0;
        for (size_t at = 0; at < piece[1] / 4; at++) total += words[at] * key[at + sum];
        piece[2 + sum] += total;
    }
}
int cuStreamCreate(long *stream) { return !(*stream = current_context()) * 201; }
int cuStreamSynchronize(long stream) {
    int code = fault("Synchronize"), left = 0;
    for (struct work *work = queued; work < queued + waiting; work++) {
        if (work->stream != stream) queued[left++] = *work;
        else if (code) continue;
        else if (work->pieces) for (int at = 0; at < work->pieces; at++) fingerprint((void *)work->from, (uint64_t *)work->to + 6 * at);
        else if (work->from) memmove(work->to, work->from, work->size);
        else memset(work->to, work->value, work->size);
    }
    return waiting = left, code;
}
static int copy(const char *call, char *to, char *from, size_t size, long stream, char *on_gpu) {
    int code = range_at(on_gpu) && !range_at(on_gpu)->mapped ? 0 : fault(call);
    if (code == SIGKILL) raise(code);
    if (code || !reaches(on_gpu, size)) return code ?: 1;
    if (range_at(on_gpu)->mapped) {
        FILE *file = open_file("copies", 0, "a");
        fprintf(file, "%s %zu\n", call, size), fclose(file);
    }
    return enqueue((struct work){to, from, size, .stream = stream});
}
int cuMemcpyDtoHAsync_v2(char *to, char *from, size_t size, long stream) { return copy("CopyOut", to, from, size, stream, from); }
int cuMemcpyHtoDAsync_v2(char *to, char *from, size_t size, long stream) { return copy("CopyIn", to, from, size, stream, to); }
int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t size, long stream) {
    return reaches(from, size) ? copy("CopyOnGpu", to, from, size, stream, to) : 1;
}
int cuMemsetD8Async(char *address, unsigned char value, size_t size, long stream) {
    return reaches(address, size) ? enqueue((struct work){address, NULL, size, value, .stream = stream}) : 1;
}
int cuMemcpy(char *to, char *from, size_t size) {
    return (range_at(to) && !reaches(to, size)) || (range_at(from) && !reaches(from, size)) ? 1 : !memmove(to, from, size);
}
int cuMemcpyHtoD_v2(char *to, char *from, size_t size) { return cuMemcpy(to, from, size); }
int cuMemcpyDtoH_v2(char *to, char *from, size_t size) { return cuMemcpy(to, from, size); }
/* The one program that it knows is the shim's. The fault `Launch` leaves out the last piece, and does not say so. */
int cuModuleLoadData(long *module) {
    dlopen("libm.so.6", RTLD_NOW); /* as the driver loads its compiler */
    while (self.calls) usleep(1000);
    return fault("Module") ?: !(*module = current_context());
}
int cuModuleGetFunction(long *function, long module) { return *function = module, 0; }
int cuLaunchKernel(long function, unsigned pieces, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, long stream, char ***arguments) {
    if (function != current_context()) return 400;
    return enqueue((struct work){*arguments[1], *arguments[0], .pieces = pieces - !!fault("Launch"), .stream = stream});
}
