/* The two functions of a torch allocator, over NCCL's. Python finds NCCL and hands its functions in, so
 * this needs no header. It is C because torch calls it holding a lock, and without the GIL. */
#include <stddef.h>

static int (*nccl_alloc)(void **pointer, size_t size);
static int (*nccl_free)(void *pointer);

void symm_bind(int (*alloc)(void **, size_t), int (*release)(void *)) {
    nccl_alloc = alloc;
    nccl_free = release;
}

/* torch has already made `device` the current one. */
void *symm_alloc(size_t size, int device, void *stream) {
    void *pointer = NULL;
    return nccl_alloc(&pointer, size) == 0 ? pointer : NULL;
}

void symm_free(void *pointer, size_t size, int device, void *stream) { nccl_free(pointer); }
