/* Another preloaded library, which finds the function that it wraps in the usual way. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>

pid_t getppid(void) {
  pid_t (*next)(void) = (pid_t(*)(void))dlsym(RTLD_NEXT, "getppid");
  return next && next != getppid ? -next() : 0;
}

int curl_easy_init(void) { return 42; }
