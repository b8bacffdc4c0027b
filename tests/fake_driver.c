/* A stand-in for NVIDIA's libcuda and NVML, under which a CUDA build of torch runs up to its first
 * kernel. NVML shows three cards, of which the first is full. Each start of the driver appends its
 * mask to the file that DRIVER_LOG names. Then it fails, as it would without a device. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NO_DEVICE = 100 };

int cuInit(unsigned flags) {
  const char *mask = getenv("CUDA_VISIBLE_DEVICES");
  FILE *log = fopen(getenv("DRIVER_LOG"), "a");
  fprintf(log, "%s\n", mask ? mask : "every card");
  fclose(log);
  return NO_DEVICE;
}
int cuDriverGetVersion(int *version) { *version = 99000; return OK; }
static int fail(void) { return NO_DEVICE; }

/* The CUDA runtime looks every function up through this one. */
int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *status) {
  *found = (void *)fail;
  if (strcmp(name, "cuInit") == 0) *found = (void *)cuInit;
  if (strcmp(name, "cuDriverGetVersion") == 0) *found = (void *)cuDriverGetVersion;
  if (strcmp(name, "cuGetProcAddress") == 0) *found = (void *)cuGetProcAddress_v2;
  return OK;
}

/* A handle is the card's number plus one. Queries that are not here are refused as unknown. */
int nvmlInit(void) { return OK; }
int nvmlInit_v2(void) { return OK; }
int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *card) { *card = index + 1; return OK; }
int nvmlDeviceGetUUID(intptr_t card, char *text, unsigned size) {
  snprintf(text, size, "GPU-card%d", (int)card - 1);
  return OK;
}
int nvmlDeviceGetMemoryInfo(intptr_t card, uint64_t total_free_used[3]) {
  const uint64_t free_gib[] = {0, 30, 20};
  total_free_used[0] = (uint64_t)40 << 30;
  total_free_used[1] = free_gib[card - 1] << 30;
  total_free_used[2] = total_free_used[0] - total_free_used[1];
  return OK;
}
