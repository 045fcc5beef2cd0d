/* Slurm's --sluice=high|low, which makes each step of a job a client of the scheduler.
 *
 *   cc -shared -fPIC spank_sluice.c -o spank_sluice.so
 *
 * In plugstack.conf, with the defaults of its arguments:
 *
 *   required /opt/sluice/lib/spank_sluice.so prefix=/opt/sluice state=/run/sluice/state
 */
#define _GNU_SOURCE
#include <pwd.h>
#include <slurm/spank.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

SPANK_PLUGIN(sluice, 1)

static const char* priority = NULL; /* Unless the option was given. */

static int take_priority(int unused, const char* value, int is_remote) {
  (void)unused, (void)is_remote;
  priority = strcmp(value, "high") == 0 ? "high" : strcmp(value, "low") == 0 ? "low" : NULL;
  if (!priority) slurm_error("--sluice: expected high or low, not '%s'", value);
  return priority ? 0 : -1;
}

/* `key` ends in "=". */
static const char* argument(int count, char** arguments, const char* key, const char* preset) {
  for (int i = 0; i < count; ++i) {
    if (strncmp(arguments[i], key, strlen(key)) == 0) return arguments[i] + strlen(key);
  }
  return preset;
}

/* Of the job's environment. Empty if it is not set, and valid until the next is set. */
static const char* variable(spank_t spank, const char* name) {
  char** entry = NULL;
  const size_t length = strlen(name);
  for (spank_get_item(spank, S_JOB_ENV, &entry); entry && *entry; ++entry) {
    if (strncmp(*entry, name, length) == 0 && (*entry)[length] == '=') return *entry + length + 1;
  }
  return "";
}

__attribute__((format(printf, 3, 4))) static bool set(spank_t spank, const char* name,
                                                      const char* format, ...) {
  va_list values;
  char* text = NULL;
  va_start(values, format);
  const int length = vasprintf(&text, format, values);
  va_end(values);
  if (length < 0) return false;
  const bool is_set = spank_setenv(spank, name, text, 1) == ESPANK_SUCCESS;
  free(text);
  return is_set;
}

/* After the job's own libraries. A step inherits it from its batch script. */
static bool preload(spank_t spank, const char* library) {
  const char* list = variable(spank, "LD_PRELOAD");
  return strstr(list, library) ||
         set(spank, "LD_PRELOAD", "%s%s%s", list, *list ? ":" : "", library);
}

static bool set_identity(spank_t spank) {
  uint32_t job = 0, step = 0;
  uid_t uid = 0;
  spank_get_item(spank, S_JOB_ID, &job);
  spank_get_item(spank, S_JOB_STEPID, &step);
  spank_get_item(spank, S_JOB_UID, &uid);
  char number[16];
  snprintf(number, sizeof number, "%u", uid);
  const struct passwd* user = getpwuid(uid);
  return set(spank, "SLUICE_CLIENT", "slurm-%u.%u", job, step) &&
         set(spank, "SLUICE_LABELS", "slurm_job=%u,user=%s", job, user ? user->pw_name : number) &&
         (*variable(spank, "SLUICE_NAME") ||
          set(spank, "SLUICE_NAME", "%u/%s", job, variable(spank, "SLURM_JOB_NAME")));
}

/* If the agent keeps a daemon that this user may reach. */
static bool join_mps(spank_t spank, const char* state) {
  char lock[4096];
  snprintf(lock, sizeof lock, "%s/mps-node/users.lock", state);
  return access(lock, R_OK) != 0 ||
         (set(spank, "CUDA_MPS_PIPE_DIRECTORY", "%s/mps-node", state) &&
          set(spank, "CUDA_MPS_CLIENT_PRIORITY", "%d", strcmp(priority, "low") == 0));
}

int slurm_spank_init(spank_t spank, int count, char** arguments) {
  static struct spank_option option = {
      "sluice", "high|low", "Share the GPU as a server (high) or as a job that yields to one (low)",
      1,        0,          take_priority};
  (void)count, (void)arguments;
  if (spank_context() != S_CTX_SLURMD && spank_context() != S_CTX_JOB_SCRIPT)
    spank_option_register(spank, &option);
  return 0;
}

/* As the user, just before each task starts. */
int slurm_spank_task_init(spank_t spank, int count, char** arguments) {
  if (!priority) return 0;
  const char* state = argument(count, arguments, "state=", "/run/sluice/state");
  char library[4096];
  snprintf(library, sizeof library, "%s/lib/libsluice.so",
           argument(count, arguments, "prefix=", "/opt/sluice"));

  /* A job that ran unscheduled would slow the servers beside it. */
  if (access(library, R_OK) != 0) {
    slurm_error("--sluice: can't read %s: %m", library);
  } else if (access(state, W_OK) != 0) {
    slurm_error("--sluice: can't use %s: %m; is `sluice agent` running on this node?", state);
  } else if (set(spank, "SLUICE_PRIORITY", "%s", priority) &&
             set(spank, "SLUICE_STATE_DIR", "%s", state) && set_identity(spank) &&
             preload(spank, library) && join_mps(spank, state)) {
    return 0;
  }
  return -1;
}
