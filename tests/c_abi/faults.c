/* Mistakes of a caller that no check can see, and that go wrong inside libdlops. Each shows that a
 * sanitizer is watching the library.
 */
#include <pthread.h>

#include "expect.h"

enum { ELEMENTS = 4096, REPEATS = 50 };

static int64_t shape[] = {1, 1, ELEMENTS};
static const dlops_tensor line = {
    {NULL, {kDLCPU, 0}, 3, {kDLFloat, 32, 1}, shape, NULL, 0}, 0, NULL, 0};
static const dlops_tensor* tensors[] = {&line, &line};
static void* pointers[DLOPS_SOFTMAX_SLOTS];
static dlops_plan* plan;

static void* run(void* unused) {
  const size_t bytes = dlops_plan_scratch_bytes(plan);
  void* const scratch = malloc(bytes);
  for (int repeat = 0; repeat < REPEATS; ++repeat) {
    EXPECT(dlops_run(plan, pointers, DLOPS_SOFTMAX_SLOTS, scratch, bytes, NULL) == DLOPS_OK);
  }
  free(scratch);
  return unused;
}

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const int short_result = strcmp(argv[1], "address") == 0;
  const int misaligned_descriptor = strcmp(argv[1], "undefined") == 0;
  const int shared_result = strcmp(argv[1], "thread") == 0;

  pointers[DLOPS_SOFTMAX_X] = calloc(ELEMENTS, sizeof(float));
  pointers[DLOPS_SOFTMAX_OUT] = calloc(ELEMENTS - short_result, sizeof(float));
  if (misaligned_descriptor) {
    tensors[0] = memcpy((char*)malloc(sizeof line + 1) + 1, &line, sizeof line);
  }
  dlops_softmax_params params;
  EXPECT(dlops_params_init(DLOPS_OP_SOFTMAX, &params, sizeof params) == DLOPS_OK);
  EXPECT(dlops_plan_create(DLOPS_OP_SOFTMAX, &params, tensors, 2, &plan) == DLOPS_OK);
  pthread_t other;
  if (shared_result) EXPECT(pthread_create(&other, NULL, run, NULL) == 0);
  run(NULL);
  if (shared_result) EXPECT(pthread_join(other, NULL) == 0);
  return 0;
}
