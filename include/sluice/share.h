/* Threads of one process as clients of the scheduler, and what kernel authors can tell it.
 * These functions are in libsluice.so, which must be preloaded: start the program with
 * `sluice run`. Those that give an int give 0 on success, and -1 with sluice_last_error() set. */
#ifndef SLUICE_SHARE_H_
#define SLUICE_SHARE_H_

#ifdef __cplusplus
extern "C" {
#endif

#define SLUICE_PRIORITY_HIGH 0
#define SLUICE_PRIORITY_LOW 7

/* Work of up to this many slices' length is better left whole, since each cut costs throughput. */
#define SLUICE_SLICES_LEFT_WHOLE 2

#pragma GCC visibility push(default)

/* Makes the calling thread a client until sluice_client_end. Its default-stream work then runs on
 * a stream of that priority; with PyTorch loaded, that becomes the thread's current stream.
 * Work that other threads put on this client's streams is this client's too. Calls may nest.
 * `name` may be NULL. */
int sluice_client_begin(int priority, const char* name);
int sluice_client_end(void);

/* The calling client's CUstream in the current context, or NULL. */
void* sluice_client_stream(void);

/* Tells the scheduler what the thread's next kernel costs. */
void sluice_declare_cost(double flops, double bytes);

/* How many seconds a kernel on this CUstream should take, for a higher client's sake. Zero means
 * that there is no limit at the moment. */
double sluice_slice_seconds(void* stream);
/* The least that it can become for the calling client, or zero if its work is never cut. This is
 * the limit for work that is laid out ahead of time. */
double sluice_shortest_slice_seconds(void);
/* 1 if the calling client's slices may round otherwise than the whole does (`--slice always`). */
int sluice_slices_may_round(void);

/* Why the thread's last call failed. */
const char* sluice_last_error(void);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif /* SLUICE_SHARE_H_ */
