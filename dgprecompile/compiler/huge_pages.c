/* Preloaded into cicc and ptxas, to put their code on huge pages.
 *
 * Each jumps about in tens of megabytes of code, and so spends much of its time on address translation,
 * above all in a virtual machine. No byte changes, and if any call is refused, nothing does.
 *
 * It is for x86-64 alone: on a Grace host one huge page can be 512 MiB. */
#ifdef __x86_64__
#define _GNU_SOURCE
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define HUGE_PAGE ((uintptr_t)2 << 20)

static uintptr_t round_up(uintptr_t address) { return (address + HUGE_PAGE - 1) & -HUGE_PAGE; }

/* Few systems give huge pages to a file, so a copy takes its place. */
static void move_code(char *code, size_t size) {
    char *room = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return;
    char *copy = (char *)round_up((uintptr_t)room);
    int moved = madvise(copy, size, MADV_HUGEPAGE) == 0 && memcpy(copy, code, size) &&
                mprotect(copy, size, PROT_READ | PROT_EXEC) == 0 &&
                mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, code) != MAP_FAILED;
    if (!moved) munmap(room, size + HUGE_PAGE);
}

static int move_program(struct dl_phdr_info *program, size_t size, void *unused) {
    for (int i = 0; i < program->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &program->dlpi_phdr[i];
        uintptr_t start = program->dlpi_addr + segment->p_vaddr;
        uintptr_t first = round_up(start), end = (start + segment->p_memsz) & -HUGE_PAGE;
        if (segment->p_type == PT_LOAD && segment->p_flags == (PF_R | PF_X) && first < end)
            move_code((char *)first, end - first);
    }
    return 1; /* The program comes first, and its libraries are small. */
}

__attribute__((constructor)) static void start(void) { dl_iterate_phdr(move_program, NULL); }
#endif
