// Streams, events and graphs, with the rules of stream capture from CUDA's programming guide.
//
// A stream joins a capture by waiting for an event that was recorded in it. The capture may end only when the stream
// that began it has waited, directly or not, for all the work of those that joined. Vector clocks keep track of that.
#define _GNU_SOURCE
#include "streams.h"

#include <driver_types.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_MEMBERS = 16 };
// For each stream of the capture, how much of its work comes before this point.
typedef struct { long work[MOST_MEMBERS]; } Clock;
typedef struct { long capture; Clock clock; } Event;
typedef struct { long nodes; bool has_collectives; } Graph;

long null_gpu_counters[COUNTERS];

static struct {
    long number;
    int members;  // 0 while nothing is being captured. The first member began it.
    void *streams[MOST_MEMBERS];
    Clock clocks[MOST_MEMBERS];
    pthread_t thread;
    bool is_spoilt;
    Graph *graph;
} capture;
static __thread enum cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
static int live_graphs_with_collectives;

pthread_mutex_t *take_lock(void) {
    static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    pthread_mutex_lock(&lock);
    return &lock;
}

void drop_lock(pthread_mutex_t **lock) { pthread_mutex_unlock(*lock); }

void violate(const char *what) {
    HOLD_LOCK;
    fprintf(stderr, "null GPU: %s\n", what);
    null_gpu_counters[VIOLATIONS]++;
    capture.is_spoilt = true;
}

static int member(void *stream) {
    for (int index = 0; index < capture.members; index++)
        if (capture.streams[index] == stream) return index;
    return -1;
}

bool enqueue(void *stream, enum Counter counter) {
    HOLD_LOCK;
    null_gpu_counters[counter]++;
    null_gpu_counters[ON_DEFAULT_STREAM] += stream == NULL;
    int index = member(stream);
    if (index < 0) {
        if (capture.members) violate("work went to a stream outside the capture, so a replay would lack it");
        return false;
    }
    capture.clocks[index].work[index]++;
    capture.graph->nodes++;
    null_gpu_counters[CAPTURED_KERNELS] += counter == KERNELS;
    capture.graph->has_collectives |= counter == COLLECTIVES;
    return true;
}

// ---- Waiting

static int refuse_if(bool is_forbidden) {
    if (!is_forbidden) return 0;
    violate("the host waited for the device, or asked after it, during a capture");
    return cudaErrorStreamCaptureUnsupported;
}

static bool this_thread_captures(void) {
    return capture.members && pthread_equal(capture.thread, pthread_self()) && capture_mode != cudaStreamCaptureModeRelaxed;
}

static bool is_captured(const Event *event) { return capture.members && event->capture == capture.number; }

int wait_for_device(void) {
    HOLD_LOCK;
    null_gpu_counters[SYNCS]++;
    return refuse_if(capture.members);
}

int cudaDeviceSynchronize(void) { return wait_for_device(); }

int cudaStreamSynchronize(void *stream) {
    HOLD_LOCK;
    null_gpu_counters[SYNCS]++;
    return refuse_if(member(stream) >= 0 || this_thread_captures());
}

int cudaEventQuery(Event *event) {
    HOLD_LOCK;
    return refuse_if(is_captured(event) || this_thread_captures());
}

int cudaEventSynchronize(Event *event) {
    HOLD_LOCK;
    null_gpu_counters[SYNCS]++;
    return cudaEventQuery(event);
}

// ---- Events

int cudaEventCreate(Event **event) { return (*event = calloc(1, sizeof(Event))) == NULL; }
int cudaEventCreateWithFlags(Event **event) { return cudaEventCreate(event); }

int cudaEventDestroy(Event *event) {
    free(event);
    return 0;
}

// Long enough that a benchmark which repeats until some time has passed ends at once.
int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 1000;
    return 0;
}

int cudaEventRecord(Event *event, void *stream) {
    HOLD_LOCK;
    int index = member(stream);
    *event = index < 0 ? (Event){0} : (Event){capture.number, capture.clocks[index]};
    return 0;
}

int cudaEventRecordWithFlags(Event *event, void *stream) { return cudaEventRecord(event, stream); }

int cudaStreamWaitEvent(void *stream, Event *event) {
    HOLD_LOCK;
    int index = member(stream);
    if (!is_captured(event)) {
        if (index >= 0) violate("a stream in the capture waited for work outside it");
        return 0;
    }
    if (index < 0) {
        if (stream == NULL || capture.members == MOST_MEMBERS) {
            violate("the default stream, or one stream too many, was made to join a capture");
            return cudaErrorStreamCaptureImplicit;
        }
        index = capture.members++;
        capture.streams[index] = stream;
    }
    for (int other = 0; other < capture.members; other++)
        if (capture.clocks[index].work[other] < event->clock.work[other]) capture.clocks[index].work[other] = event->clock.work[other];
    return 0;
}

// ---- Capture and replay

int cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return 0;
}

int cudaStreamBeginCapture(void *stream) {
    HOLD_LOCK;
    long number = ++null_gpu_counters[CAPTURES];
    capture = (typeof(capture)){number, .members = 1, .streams = {stream}, .thread = pthread_self(), .graph = calloc(1, sizeof(Graph))};
    return 0;
}

int cudaStreamEndCapture(void *stream, Graph **graph) {
    HOLD_LOCK;
    for (int index = 1; index < capture.members; index++)
        if (capture.clocks[0].work[index] < capture.clocks[index].work[index]) violate("a capture ended without waiting for a stream that had joined it");
    capture.members = 0;
    *graph = capture.is_spoilt ? NULL : capture.graph;
    return capture.is_spoilt ? cudaErrorStreamCaptureInvalidated : 0;
}

int cudaStreamGetCaptureInfo(void *stream, enum cudaStreamCaptureStatus *status, unsigned long long *number, Graph **graph,
                             void **dependencies, void **edges, size_t *dependency_count) {
    HOLD_LOCK;
    *status = member(stream) < 0 ? cudaStreamCaptureStatusNone : cudaStreamCaptureStatusActive;
    if (number) *number = capture.number;
    if (graph) *graph = capture.graph;
    if (dependency_count) *dependency_count = 0;
    return 0;
}

int cudaStreamIsCapturing(void *stream, enum cudaStreamCaptureStatus *status) {
    return cudaStreamGetCaptureInfo(stream, status, NULL, NULL, NULL, NULL, NULL);
}

int cudaGraphGetNodes(Graph *graph, void *nodes, size_t *count) {
    *count = graph->nodes;
    return 0;
}

int cudaGraphInstantiateWithFlags(Graph **executable, Graph *graph) {
    HOLD_LOCK;
    *executable = graph;
    live_graphs_with_collectives += graph->has_collectives;
    return 0;
}

int cudaGraphInstantiate(Graph **executable, Graph *graph) { return cudaGraphInstantiateWithFlags(executable, graph); }

int cudaGraphExecDestroy(Graph *executable) {
    HOLD_LOCK;
    live_graphs_with_collectives -= executable->has_collectives;
    return 0;
}

int cudaGraphLaunch(Graph *executable, void *stream) {
    enqueue(stream, REPLAYS);
    return 0;
}

int close_communicator(void) {
    HOLD_LOCK;
    if (live_graphs_with_collectives) violate("NCCL was shut down while a graph held its collectives, which hangs");
    return 0;
}
