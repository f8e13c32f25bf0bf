/* Keeps an engine on the dry device away from the network, from the server's ports and from real GPUs.
 * It is in C because ZeroMQ, gloo and NVIDIA's libraries go past Python's audit hooks. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

/* The C library's own headers would clash with the plain declarations below. */
enum { UNIX = 1, IPV4 = 2, IPV6 = 10 };
struct address { unsigned short family; char rest[108]; };

#define REAL(name) ((long (*)())dlsym(RTLD_NEXT, #name))

static int refuse(int reason) { errno = reason; return -1; }

/* A socket file in the process's own temporary folder. */
static int is_private(const struct address *address) {
    const char *folder = getenv("TMPDIR");
    return address->family == UNIX && folder && strncmp(address->rest, folder, strlen(folder)) == 0;
}

int connect(int socket, const struct address *address, unsigned size) {
    return is_private(address) ? REAL(connect)(socket, address, size) : refuse(ENETUNREACH);
}

long sendto(int socket, const void *data, size_t length, int flags, const struct address *address, unsigned size) {
    if (address && !is_private(address)) return refuse(ENETUNREACH);
    return REAL(sendto)(socket, data, length, flags, address, size);
}

/* Whatever is asked for, it gets a port on loopback that the kernel has to spare. */
int bind(int socket, const struct address *address, unsigned size) {
    struct address loopback = {address->family};
    if (address->family == IPV4) memcpy(loopback.rest + 2, "\x7f\0\0\1", 4);
    else if (address->family == IPV6) loopback.rest[21] = 1;
    else if (address->family != UNIX || is_private(address)) return REAL(bind)(socket, address, size);
    else return refuse(EACCES);
    return REAL(bind)(socket, &loopback, size);
}

/* No name reaches a resolver: each one stands for loopback. */
int getaddrinfo(const char *name, const char *service, const void *hints, void *results) {
    return REAL(getaddrinfo)(name && strchr(name, ':') ? "::1" : name ? "127.0.0.1" : NULL, service, hints, results);
}

int gethostbyaddr_r(void *address, unsigned size, int family, void *entry, char *buffer, size_t room, void **result,
                    int *error) {
    *result = NULL;
    *error = 1;
    return 0;
}

static int is_gpu(const char *path) { return path && strncmp(path, "/dev/nvidia", 11) == 0; }

#define OPEN(name) int name(const char *path, int flags, int mode) { \
    static long (*real)(); \
    return is_gpu(path) ? refuse(ENOENT) : (real = real ?: REAL(name))(path, flags, mode); \
}
OPEN(open)
OPEN(open64)
