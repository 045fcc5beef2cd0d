/* The `sluice` that pip puts on the PATH. It becomes the program inside the Python package. It is
 * no script, since an interpreter would read and change the environment of `sluice run`'s command.
 */
#define _GNU_SOURCE
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

/* From the folder of scripts: an environment or a prefix, Debian's layout, and `pip --target`. */
static const char* const kPackageFolders[] = {"lib/" SLUICE_PYTHON "/site-packages",
                                              "lib64/" SLUICE_PYTHON "/site-packages",
                                              "lib/" SLUICE_PYTHON "/dist-packages", "."};

int main(int argc, char** argv) {
  (void)argc;
  char self[PATH_MAX] = "", program[2 * PATH_MAX];
  const char* scripts = readlink("/proc/self/exe", self, sizeof self - 1) > 0 ? dirname(self) : ".";
  for (size_t i = 0; i < sizeof kPackageFolders / sizeof *kPackageFolders; ++i) {
    snprintf(program, sizeof program, "%s/../%s/sluice/bin/sluice", scripts, kPackageFolders[i]);
    execv(program, argv);
  }
  fprintf(stderr, "sluice: can't find its package near %s; try `python -m sluice`\n", scripts);
  return 1;
}
