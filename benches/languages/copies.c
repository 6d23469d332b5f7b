// Preloaded, it counts the bytes that a process moves with memcpy and memmove, in pieces of 1 KiB or more.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

_Atomic unsigned long copied_bytes;

void *memmove(void *to, const void *from, size_t len) {
  static void *(*real)(void *, const void *, size_t);
  if (!real) real = dlsym(RTLD_NEXT, "memmove");
  if (len >= 1024) copied_bytes += len;
  return real(to, from, len);
}

void *memcpy(void *to, const void *from, size_t len) __attribute__((alias("memmove")));
