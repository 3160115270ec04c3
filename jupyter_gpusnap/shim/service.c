/* The thread that makes CUDA calls for the supervisor. It copies between the GPU and a buffer that the
   two share, and decides nothing. A session lasts from OPEN until the last connection has ended. */
#include "shim.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_CONNECTIONS 64

enum verb { OPEN, BLOCK, COPY_OUT, COPY_IN, RELEASE, RECREATE };
struct request { uint64_t verb, address, size, offset; };
struct reply { uint64_t result, address, size; };

static struct session {
    CUcontext context;
    CUstream stream;
    char *buffer;
    size_t size;
    int pinned;
} session;

static void close_session(void) {
    if (session.pinned) driver.cuMemHostUnregister(session.buffer);
    if (session.buffer) munmap(session.buffer, session.size);
    if (session.stream) driver.cuStreamDestroy_v2(session.stream);
    if (session.context) driver.cuCtxPopCurrent_v2(&session.context);
    memset(&session, 0, sizeof session);
}

static CUresult open_session(int shared, size_t size) {
    /* Or these calls would spoil a graph that another thread is in the middle of capturing. */
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    close_session();
    if (!driver_found) return CUDA_ERROR_NOT_INITIALIZED;
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    CUcontext context = primary_context();
    CUresult result = context ? driver.cuCtxPushCurrent_v2(context) : CUDA_ERROR_NOT_INITIALIZED;
    if (result) return result;
    session.context = context;
    if ((result = driver.cuStreamCreate(&session.stream, CU_STREAM_NON_BLOCKING))) return result;
    void *buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, shared, 0);
    if (buffer == MAP_FAILED) return CUDA_ERROR_INVALID_VALUE;
    session.buffer = buffer, session.size = size;
    session.pinned = !driver.cuMemHostRegister_v2(buffer, size, 0); /* without, copies are only slower */
    return CUDA_SUCCESS;
}

static CUresult copy(const struct request *request) {
    if (request->offset > session.size || request->size > session.size - request->offset)
        return CUDA_ERROR_INVALID_VALUE;
    char *place = session.buffer + request->offset;
    CUresult result = request->verb == COPY_OUT
        ? driver.cuMemcpyDtoHAsync_v2(place, request->address, request->size, session.stream)
        : driver.cuMemcpyHtoDAsync_v2(request->address, place, request->size, session.stream);
    return result ? result : driver.cuStreamSynchronize(session.stream);
}

static CUresult carry_out(const struct request *request, int shared, struct reply *reply) {
    if (request->verb == OPEN) return open_session(shared, request->size);
    if (!session.buffer) return CUDA_ERROR_NOT_INITIALIZED;
    switch (request->verb) {
    case BLOCK: return blocks_get(request->offset, &reply->address, &reply->size);
    case COPY_OUT: case COPY_IN: return copy(request);
    case RELEASE: return blocks_release();
    case RECREATE: return blocks_recreate(session.stream);
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

/* 0 once the connection has ended. */
static int answer(int connection) {
    struct request request;
    struct reply reply = {0};
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control;
    struct iovec data = {&request, sizeof request};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    int shared = -1;
    if (recvmsg(connection, &message, MSG_CMSG_CLOEXEC) != sizeof request) return 0;
    if (CMSG_FIRSTHDR(&message)) memcpy(&shared, CMSG_DATA(&control.header), sizeof shared);
    reply.result = carry_out(&request, shared, &reply);
    if (shared >= 0) close(shared);
    return send(connection, &reply, sizeof reply, MSG_NOSIGNAL) == sizeof reply;
}

static void *serve(void *listener) {
    struct pollfd watched[1 + MAX_CONNECTIONS] = {{(int)(intptr_t)listener, POLLIN, 0}};
    int count = 1;
    pthread_setname_np(pthread_self(), "gpusnap-shim");
    while (!(watched[0].revents & POLLNVAL)) {
        if (poll(watched, count, -1) < 0) continue;
        for (int at = count - 1; at > 0; at--) {
            if (!watched[at].revents || answer(watched[at].fd)) continue;
            /* Before the connection closes, which tells the supervisor that nothing of it is left. */
            if (count == 2) close_session();
            close(watched[at].fd);
            watched[at] = watched[--count];
        }
        if (watched[0].revents & POLLIN) {
            int connection = accept4(watched[0].fd, NULL, NULL, SOCK_CLOEXEC);
            if (connection < 0) usleep(10000); /* out of descriptors; the supervisor will give up */
            else if (count > MAX_CONNECTIONS) close(connection);
            else watched[count++] = (struct pollfd){connection, POLLIN, 0};
        }
    }
    return NULL;
}

/* Called by the agent. In any other process that has the shim, it only passes calls on. */
EXPORT int gpusnap_start(int listener) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&thread, NULL, serve, (void *)(intptr_t)listener);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!failure) blocks_enable();
    return failure;
}
