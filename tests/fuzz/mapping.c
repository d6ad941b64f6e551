// ASan does not see a read past the end of a mapped file, so the linker has files read to the heap.
#include <stdlib.h>
#include <unistd.h>

#include "config/base/memory.h"
#include "config/base/status.h"

void *__wrap_mmap(void *address, size_t length, int protection, int flags, int file, off_t offset);
int __wrap_munmap(void *address, size_t length);

void *__wrap_mmap(void *address, size_t length, int protection, int flags, int file, off_t offset) {
    (void)address;
    (void)protection;
    (void)flags;
    void *copy = memory_allocate(length, 1);
    INVARIANT(pread(file, copy, length, offset) == (ssize_t)length);
    return copy;
}

int __wrap_munmap(void *address, size_t length) {
    (void)length;
    free(address);
    return 0;
}
