/* qemu refuses an mremap of zero bytes, with which Linux maps shared pages once more. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { kReadAndWrite = 3, kShared = 1 };

void* mremap(void* address, size_t old_size, size_t size, int flags, void* target) {
  if (old_size > 0) return (void*)syscall(SYS_mremap, address, old_size, size, flags, target);
  FILE* maps = fopen("/proc/self/maps", "r");
  long result = -1;
  for (char line[4096]; fgets(line, sizeof line, maps);) {
    size_t start = 0, end = 0, offset = 0;
    sscanf(line, "%zx-%zx %*s %zx", &start, &end, &offset);
    if ((size_t)address < start || (size_t)address >= end) continue;
    const int file = open(strtok(strchr(line, '/'), "\n"), O_RDWR);
    offset += (size_t)address - start;
    result = syscall(SYS_mmap, NULL, size, kReadAndWrite, kShared, file, offset);
    close(file);
  }
  fclose(maps);
  return (void*)result;
}
