/* Lets nvcc's front end, cicc, parse DeepGEMM's headers once, and then compile any number of kernels.
 *
 * cicc is started with this library preloaded, and reads the headers from its standard input, while the
 * preprocessor is still writing them. At their end it waits here. For each job it forks, and the child
 * reads on into that kernel's own lines. So every kernel is a translation unit to itself, exactly as in
 * DeepGEMM's own command, and nothing of one kernel can reach another.
 *
 * The socket DGPRECOMPILE_FORK_FD carries lines: "ready" out, a job's number in, "NUMBER STATUS" out.
 * A job's folder is named by its number and holds `body.ii`; cicc leaves its PTX there. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_JOBS 4096

static FILE *text;
static off64_t position;
static int channel, is_job;
static struct { pid_t pid; long number; } jobs[MAX_JOBS];
static int running;

static FILE *open_file(const char *path, const char *mode) {
    FILE *(*next)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    return next(path, mode);
}

static void report_finished_jobs(void) {
    int status;
    for (int i = running - 1; i >= 0; i--) {
        if (waitpid(jobs[i].pid, &status, WNOHANG) > 0) {
            dprintf(channel, "%ld %d\n", jobs[i].number, status);
            jobs[i] = jobs[--running];
        }
    }
}

/* Byte by byte, so that nothing waits in a buffer where poll cannot see it. */
static long read_number(void) {
    long number = 0;
    char digit;
    while (read(channel, &digit, 1) == 1) {
        if (digit == '\n') return number;
        number = number * 10 + (digit - '0');
    }
    _exit(0); /* No more jobs. */
}

/* Returns only in a forked child, with `text` at the start of its kernel. */
static void serve(void) {
    dprintf(channel, "ready\n");
    for (;;) {
        struct pollfd request = {.fd = channel, .events = POLLIN};
        int waiting = poll(&request, running < MAX_JOBS, running ? 2 : -1);
        report_finished_jobs();
        if (waiting <= 0) continue;

        long number = read_number();
        pid_t pid = fork();
        if (pid == 0) {
            char folder[32];
            snprintf(folder, sizeof folder, "%ld", number);
            close(channel);
            if (chdir(folder) != 0 || !(text = open_file("body.ii", "r"))) _exit(1);
            is_job = 1;
            return;
        }
        if (pid < 0) {
            dprintf(channel, "%ld -1\n", number);
        } else {
            jobs[running].pid = pid;
            jobs[running++].number = number;
        }
    }
}

static ssize_t read_text(void *cookie, char *buffer, size_t size) {
    size_t count = fread(buffer, 1, size, text);
    if (count == 0 && !is_job) {
        serve();
        count = fread(buffer, 1, size, text);
    }
    position += count;
    return count;
}

/* cicc asks where it is, but never moves. */
static int tell(void *cookie, off64_t *offset, int whence) {
    if (whence != SEEK_CUR || *offset != 0) return -1;
    *offset = position;
    return 0;
}

FILE *fopen(const char *path, const char *mode) {
    const char *socket = getenv("DGPRECOMPILE_FORK_FD"), *suffix = strrchr(path, '.');
    int is_source = socket && !text && mode[0] == 'r' && suffix && strcmp(suffix, ".ii") == 0;
    if (!is_source || strcmp(program_invocation_short_name, "cicc") != 0) return open_file(path, mode);
    channel = atoi(socket);
    text = stdin;
    return fopencookie(NULL, "r", (cookie_io_functions_t){.read = read_text, .seek = tell});
}
