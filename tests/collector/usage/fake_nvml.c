/* Stands in for libnvidia-ml.so.1, with the entry points and layouts of nvml.h.
 *
 * It has four GPUs. The second does not tell how busy it is, and the third is denied to us. The
 * fourth is divided, and only its one MIG slice, number 4, answers. FAKE_NVML_PERCENT is how busy
 * the first is.
 * The file FAKE_NVML lists who has them open, a line each: GPU PID BYTES SM_PERCENT.
 */
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { MAX_USERS = 32, BUSY_PERCENT = 80, DIVIDED = 3, SLICE = 4 };

typedef struct { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; } Sample;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned long long total, free, used; } Memory;

static int devices[5] = {0, 1, 2, DIVIDED, SLICE};

static unsigned users(int *device, Process *processes, Sample *samples) {
    FILE *file = fopen(getenv("FAKE_NVML"), "r");
    unsigned count = 0, pid, sm;
    unsigned long long bytes;
    int gpu;
    while (file && count < MAX_USERS && fscanf(file, "%d %u %llu %u", &gpu, &pid, &bytes, &sm) == 4) {
        if (gpu != *device) continue;
        if (processes) processes[count] = (Process){.pid = pid, .bytes = bytes};
        if (samples) samples[count] = (Sample){.pid = pid, .sm = sm};
        count++;
    }
    if (file) fclose(file);
    return count;
}

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **device) {
    *device = &devices[index];
    return index == 2 ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetUUID(int *device, char *uuid, unsigned size) {
    snprintf(uuid, size, "%s-%d", *device == SLICE ? "MIG" : "GPU", *device);
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(int *device, Utilization *rates) {
    char *percent = getenv("FAKE_NVML_PERCENT");
    *rates = (Utilization){.gpu = percent ? atoi(percent) : BUSY_PERCENT};
    return *device ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMemoryInfo(int *device, Memory *memory) {
    *memory = (Memory){.total = 1ULL << 34};
    return *device == DIVIDED ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(int *device, unsigned *count) {
    *count = *device == DIVIDED ? 7 : 0;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(int *device, unsigned index, int **slice) {
    *slice = &devices[SLICE];
    return index == 2 ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetComputeRunningProcesses_v3(int *device, unsigned *count, Process *found) {
    if (*device == DIVIDED) return NO_PERMISSION;
    *count = users(device, found, NULL);
    return *count && !found ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetProcessUtilization(int *device, Sample *found, unsigned *count, unsigned long long since) {
    *count = users(device, NULL, found);
    if (!found) *count = MAX_USERS;
    return !found ? INSUFFICIENT_SIZE : *count ? SUCCESS : NOT_FOUND;
}
