/* The thread that makes CUDA calls for the supervisor, and decides nothing. A session lasts from OPEN until the last
   connection has ended. */
#include "shim.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_CONNECTIONS 64

enum verb { OPEN, COPY_OUT = 2, COPY_IN, RELEASE, RECREATE, PLAN, ZERO, FINGERPRINT, HOLD, TAKE, PREPARE };
struct request { uint64_t verb, address, size, offset; };
struct reply { uint64_t result, address, size; };

/* A copy is waited for only once the next has been started, or none has come. So the link is never idle. */
static struct { int connection; CUstream stream; } under_way = {.connection = -1};

static void finish_copy(void) {
    if (under_way.connection < 0) return;
    struct reply reply = {.result = driver.cuStreamSynchronize(under_way.stream)};
    send_message(under_way.connection, &reply, sizeof reply, -1);
    under_way.connection = -1;
}

static CUresult start_copy(const struct request *request, int connection) {
    CUstream stream;
    if (request->offset > session.size || request->size > session.size - request->offset)
        return CUDA_ERROR_INVALID_VALUE;
    char *place = session.buffer + request->offset;
    CUresult result = session_use_for(request->address, &stream);
    if (result) return result;
    result = request->verb == COPY_OUT ? driver.cuMemcpyDtoHAsync_v2(place, request->address, request->size, stream)
                                       : driver.cuMemcpyHtoDAsync_v2(request->address, place, request->size, stream);
    finish_copy();
    if (!result) under_way.connection = connection, under_way.stream = stream;
    return result;
}

static CUresult carry_out(const struct request *request, int received, struct reply *reply, int *to_send) {
    /* Or this thread's calls would spoil a graph that another is in the middle of capturing. */
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (!driver_is_whole) return CUDA_ERROR_NOT_INITIALIZED;
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    if (request->verb == PREPARE) return fingerprints_prepare(), CUDA_SUCCESS;
    if (request->verb == OPEN) return session_open(received, request->size);
    if (request->verb == HOLD) return moving_export(request->address, request->size, to_send);
    if (!session.buffer) return CUDA_ERROR_NOT_INITIALIZED;
    switch (request->verb) {
    case RELEASE: return moving_release();
    case RECREATE: return moving_recreate();
    case PLAN: return moving_plan(&reply->size);
    case ZERO: return moving_zero(request->size);
    case FINGERPRINT: return fingerprint(request->size);
    case TAKE: return moving_take(request->address, received);
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

/* 0 once the connection has ended. */
static int answer(int connection) {
    struct request request;
    struct reply reply = {0};
    int received, to_send = -1, is_open = receive_message(connection, &request, sizeof request, &received);
    int is_copy = is_open && session.buffer && (request.verb == COPY_OUT || request.verb == COPY_IN);
    if (!is_copy) finish_copy();
    if (is_open)
        reply.result = is_copy ? start_copy(&request, connection) : carry_out(&request, received, &reply, &to_send);
    if (received >= 0) close(received);
    if (is_copy && !reply.result) return 1;
    is_open = is_open && send_message(connection, &reply, sizeof reply, to_send);
    if (to_send >= 0) close(to_send);
    return is_open;
}

static void *serve(void *listener) {
    struct pollfd watched[1 + MAX_CONNECTIONS] = {{(int)(intptr_t)listener, POLLIN, 0}};
    int count = 1;
    pthread_setname_np(pthread_self(), "gpusnap-shim");
    while (!(watched[0].revents & POLLNVAL)) {
        if (poll(watched, count, under_way.connection < 0 ? -1 : 0) <= 0) {
            finish_copy();
            continue;
        }
        for (int at = count - 1; at > 0; at--) {
            if (!watched[at].revents || answer(watched[at].fd)) continue;
            /* Before the connection closes, which tells the supervisor that nothing of it is left. */
            if (count == 2) session_close();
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

int service_start(int listener) {
    pthread_t thread;
    return start_thread(&thread, serve, listener);
}

/* Called by the agent. */
EXPORT int gpusnap_start(int listener) {
    int failure = service_start(listener);
    if (!failure && !table.role) children_enable();
    if (!failure) table.role = KERNEL;
    return failure;
}
