/* A stand-in for libnvidia-ml.so.1 with simulated GPUs, so that NVIDIA's own binding is exercised.
 *
 * It answers from the file that SIMULATED_NVML names: lines of `HANDLE CALL VALUE...`, where handle
 * 0 is the driver. A call without a line is "not supported". In place of values, `!N` returns
 * error N, `hang` never returns and `crash` dies. Each count of the cards reads the file anew and
 * adds a byte to FILE.sweeps, so a test can wait for a sweep and not for a time.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7 };
typedef unsigned int u32;
typedef unsigned long long u64;
typedef uintptr_t Handle;

static char state[1 << 18], answer[1 << 14];
static u64 v[1024];
static u32 count;

static void load(void) {
    FILE *file = fopen(getenv("SIMULATED_NVML"), "r");
    state[0] = '\n';
    state[1 + fread(state + 1, 1, sizeof state - 2, file)] = 0;
    fclose(file);
}

static int find(Handle handle, const char *call, int a, int b) {
    char key[128], *rest, *next;
    int length = sprintf(key, "\n%lu %s", (unsigned long)handle, call);
    if (a >= 0) length += sprintf(key + length, ".%d", a);
    if (b >= 0) length += sprintf(key + length, ".%d", b);
    key[length++] = ' ', key[length] = 0;
    if (!(rest = strstr(state, key))) return NOT_SUPPORTED;
    rest += length;
    sprintf(answer, "%.*s", (int)strcspn(rest, "\n"), rest);
    if (answer[0] == '!') return atoi(answer + 1);
    if (!strcmp(answer, "crash")) *(volatile int *)0 = 0;
    while (!strcmp(answer, "hang")) pause();
    for (count = 0, rest = answer; v[count] = strtoull(rest, &next, 10), next != rest; rest = next)
        count++;
    return OK;
}

#define FIND(...) do { int failed = find(__VA_ARGS__); if (failed) return failed; } while (0)
#define PLAIN(handle, call) FIND(handle, #call, -1, -1)
#define ONE(call, type) \
    int nvmlDeviceGet##call(Handle h, type *out) { PLAIN(h, call); *out = v[0]; return OK; }
#define TWO(call) int nvmlDeviceGet##call(Handle h, u32 *out, u32 *other) { \
    PLAIN(h, call); *out = v[0], *other = v[1]; return OK; }
#define PICK(call, type) int nvmlDeviceGet##call(Handle h, int which, type *out) { \
    FIND(h, #call, which, -1); *out = v[0]; return OK; }
#define TEXT(call) int nvmlDeviceGet##call(Handle h, char *out, u32 size) { \
    PLAIN(h, call); snprintf(out, size, "%s", answer); return OK; }

int nvmlInitWithFlags(u32 flags) {
    printf("WARNING: the real library also prints to standard output");
    fflush(stdout);
    load();
    PLAIN(0, Init);
    return OK;
}

int nvmlSystemGetDriverVersion(char *out, u32 size) {
    PLAIN(0, Driver);
    snprintf(out, size, "%s", answer);
    return OK;
}

int nvmlDeviceGetCount_v2(u32 *out) {
    char path[4096];
    load();
    snprintf(path, sizeof path, "%s.sweeps", getenv("SIMULATED_NVML"));
    FILE *sweeps = fopen(path, "a");
    fputc('.', sweeps), fclose(sweeps);
    PLAIN(0, Count);
    *out = v[0];
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(u32 index, Handle *out) {
    FIND(0, "Handle", index, -1);
    *out = v[0];
    return OK;
}

TEXT(Name) TEXT(UUID)
ONE(MinorNumber, u32) ONE(PowerUsage, u32) ONE(EnforcedPowerLimit, u32)
ONE(PowerManagementDefaultLimit, u32) ONE(TotalEnergyConsumption, u64)
ONE(CurrentClocksEventReasons, u64) ONE(PcieReplayCounter, u32) ONE(RetiredPagesPendingStatus, u32)
ONE(CurrPcieLinkGeneration, u32) ONE(MaxPcieLinkGeneration, u32)
ONE(CurrPcieLinkWidth, u32) ONE(MaxPcieLinkWidth, u32)
ONE(MaxMigDeviceCount, u32) ONE(GpuInstanceId, u32)
TWO(MigMode) TWO(EccMode) TWO(EncoderUtilization) TWO(DecoderUtilization)
PICK(Temperature, u32) PICK(TemperatureThreshold, u32) PICK(ClockInfo, u32) PICK(MaxClockInfo, u32)
PICK(MigDeviceHandleByIndex, Handle)

int nvmlDeviceGetUtilizationRates(Handle h, u32 *out) {
    PLAIN(h, Util);
    out[0] = v[0], out[1] = 0;
    return OK;
}

int nvmlDeviceGetMarginTemperature(Handle h, int *out) {
    PLAIN(h, MarginTemperature);
    out[1] = v[0];
    return OK;
}

int nvmlDeviceGetMemoryInfo(Handle h, u64 *out) { /* The line has total, reserved and used. */
    PLAIN(h, Memory);
    out[0] = v[0], out[1] = v[0] - v[1] - v[2], out[2] = v[1] + v[2];
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Handle h, u64 *out) {
    PLAIN(h, Memory);
    out[1] = v[0], out[2] = v[1], out[3] = v[0] - v[1] - v[2], out[4] = v[2];
    return OK;
}

int nvmlDeviceGetTotalEccErrors(Handle h, int kind, int counter, u64 *out) {
    FIND(h, "TotalEccErrors", kind, counter);
    *out = v[0];
    return OK;
}

int nvmlDeviceGetRemappedRows(Handle h, u32 *corrected, u32 *uncorrected, u32 *pending, u32 *failed) {
    PLAIN(h, RemappedRows);
    *corrected = v[0], *uncorrected = v[1], *pending = v[2], *failed = v[3];
    return OK;
}

int nvmlDeviceGetRetiredPages(Handle h, int cause, u32 *size, u64 *pages) {
    FIND(h, "RetiredPages", cause, -1);
    int room = *size >= v[0];
    *size = v[0];
    return room ? OK : TOO_SMALL;
}

typedef struct { u32 id, scope; u64 at, latency; int type, status; u64 value; } Field;
int nvmlDeviceGetFieldValues(Handle h, int size, Field *fields) {
    for (int i = 0; i < size; i++)
        if (!(fields[i].status = find(h, "Field", fields[i].id, -1))) fields[i].value = v[0];
    return OK;
}

typedef struct { u32 pid; u64 bytes; u32 gpu_instance, compute_instance; } Process;
#define PROCESSES(kind) \
    int nvmlDeviceGet##kind##RunningProcesses_v3(Handle h, u32 *size, Process *out) { \
        PLAIN(h, kind); \
        int room = *size >= count / 2; \
        *size = count / 2; \
        for (u32 i = 0; room && i < *size; i++) out[i] = (Process){v[2 * i], v[2 * i + 1]}; \
        return room ? OK : TOO_SMALL; \
    }
PROCESSES(Compute) PROCESSES(Graphics) PROCESSES(MPSCompute)

typedef struct { u32 pid; u64 at; u32 sm, memory, encoder, decoder; } Activity;
int nvmlDeviceGetProcessUtilization(Handle h, Activity *out, u32 *size, u64 since) {
    PLAIN(h, Activity);
    if (!(*size = count / 2)) return NOT_FOUND;
    for (u32 i = 0; out && i < *size; i++) out[i] = (Activity){v[2 * i], since + 1, v[2 * i + 1]};
    return out ? OK : TOO_SMALL;
}

int nvmlGpmSampleAlloc(double **out) { return !(*out = malloc(sizeof(double))); }
int nvmlGpmSampleFree(double *sample) { free(sample); return OK; }
int nvmlGpmMigSampleGet(Handle h, u32 instance, double *sample) {
    FIND(h, "Engine", instance, -1);
    *sample = v[0];
    return OK;
}

typedef struct { u32 version, count; double *before, *after; u32 id; int status; double value; } Gpm;
int nvmlGpmMetricsGet(Gpm *request) {
    request->status = request->id == 1 ? OK : NOT_SUPPORTED;
    request->value = *request->after;
    return OK;
}
