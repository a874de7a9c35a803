// What driver.c needs from streams.c.
#include <pthread.h>
#include <stdbool.h>

// counters.py lists these in the same order.
enum Counter {
    KERNELS, COPIES, COLLECTIVES, SYNCS, CAPTURES, REPLAYS, ON_DEFAULT_STREAM, VIOLATIONS, CAPTURED_KERNELS,
    BYTES_TO_HOST, COUNTERS
};
extern long null_gpu_counters[COUNTERS];

// Count one piece of work. Returns whether it was captured, in which case it must not run now.
bool enqueue(void *stream, enum Counter counter);
int wait_for_device(void);
int close_communicator(void);
// Report something that CUDA forbids, or that would go wrong on a card. It spoils any capture under way.
void violate(const char *what);

// One recursive lock for all state, held to the end of the block.
pthread_mutex_t *take_lock(void);
void drop_lock(pthread_mutex_t **lock);
#define HOLD_LOCK pthread_mutex_t *held __attribute__((cleanup(drop_lock))) = take_lock()
